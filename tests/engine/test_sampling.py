import random

import pytest
import torch
import transformers
from tiny import END, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models

from saliq.engine.detokenizer import StopStrings, TokenBytes
from saliq.engine.sampling import (
    _DRAWS_AT_ONCE,
    Choice,
    Filters,
    Sampler,
    SamplingParams,
    draw,
)
from saliq.hf.generation import Rules

PROMPT = torch.tensor([[1]])
DRAWS = 6000


@pytest.mark.parametrize(
    "warpers",
    [
        {},
        {"Temperature": 0.5, "TopK": 5},
        {"Temperature": 0.5, "TopP": 0.6},
        {"Temperature": 4.0, "TopP": 0.05},  # Most draws are rejected.
        {"TopP": 0.9, "MinP": 0.02},
        {"TopK": 20, "TopP": 0.8, "MinP": 0.2},
        {"MinP": 0.1},
        {"Temperature": 0.7, "Typical": 0.5},
    ],
)
@pytest.mark.parametrize(
    ("device", "at_once"), [("cpu", 1), ("cpu", 4), pytest.param("cuda", 4, marks=pytest.mark.gpu)]
)
def test_draws_follow_transformers_distribution(warpers, device, at_once, monkeypatch):
    monkeypatch.setitem(_DRAWS_AT_ONCE, device, at_once)
    logits = 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    processors = [getattr(transformers, f"{name}LogitsWarper")(v) for name, v in warpers.items()]
    expected = transformers.LogitsProcessorList(processors)(PROMPT, logits).softmax(-1)[0]
    # Filters that are not among the usual ones are applied to each row on its own, which is slow.
    draws = DRAWS // (10 if "Typical" in warpers else 1)
    sampler = Sampler(SamplingParams(seed=0), Rules(PROMPT.to(device), processors, True))
    drawn = Choice([sampler] * draws, logits.to(device).expand(draws, -1)).tokens()
    counts = torch.tensor([token for token, _ in drawn]).bincount(minlength=600)
    # Kolmogorov's test at one in a thousand, with the tokens as they lie and by likelihood.
    for order in torch.arange(600), expected.argsort():
        assert (counts / draws - expected)[order].cumsum(0).abs().max() < 1.95 / draws**0.5
    assert counts[expected * draws > 20].all()
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("filters", [None, *(Filters(1, k, 0.5) for k in (0, 3))])
def test_scores_that_are_not_numbers_spoil_only_their_row(filters):
    scores = torch.zeros(4, 300)
    scores[0, 7], scores[1, 7], scores[2], scores[3, 299] = torch.nan, torch.inf, -torch.inf, 30
    assert draw(scores, filters, [random.Random(0)] * 4).tokens.tolist() == [-1] * 3 + [299]


def test_penalties_count_the_reply_and_not_the_prompt():
    sampling = SamplingParams(presence_penalty=0.5, frequency_penalty=2, logit_bias={0: 7})
    sampler = Sampler(sampling, Rules(PROMPT, [], False))
    for token in (2, 3, 3):
        sampler.record(token, torch.zeros(4))
    assert sampler.adjusted(torch.zeros(4)).tolist() == [7, 0, -2.5, -4.5]


@pytest.mark.parametrize(
    ("stops", "given", "shown", "is_found"),
    [
        (["END"], ["a E", "N", "D b"], ["a ", "", ""], True),
        (["END"], ["E", "Nd", " EN"], ["", "ENd", " EN"], False),
        (["aab"], ["aa", "a", "b"], ["", "a", ""], True),
        (["c", "bcd"], ["abcd"], ["a"], True),
    ],
)
def test_no_part_of_a_stop_string_is_shown(stops, given, shown, is_found):
    strings = StopStrings(stops)
    assert [strings.add(text, at == len(given)) for at, text in enumerate(given, 1)] == shown
    assert (strings.found is not None) == is_found


def test_bytes_of_byte_level_tokens():
    tokenizer, text = tiny_tokenizer(), f"é 🙂{END}"
    assert b"".join(map(TokenBytes(tokenizer), tokenizer.encode(text))) == text.encode()


def test_bytes_of_sentencepiece_tokens():
    vocabulary = {"a": 0, "▁é": 1, "<0xF0>": 2}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spell = TokenBytes(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert [spell(token) for token in (1, 2, 99)] == [" é".encode(), b"\xf0", b""]


@pytest.mark.gpu
@pytest.mark.parametrize("words", [128256, 151936, 50257])
def test_a_gpu_takes_the_first_of_the_likeliest_tokens(words):
    scores = torch.randn(6, words).bfloat16().float().clamp_(max=3.5)
    scores[0, -1], scores[1, 777], scores[2, 777], scores[3] = 4, torch.nan, torch.inf, -torch.inf
    expected = [words - 1, -1, -1, -1, *scores[4:].argmax(-1).tolist()]
    assert draw(scores.cuda(), None, []).tokens.tolist() == expected
