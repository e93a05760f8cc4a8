import pytest
import torch
import transformers
from tiny import END, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models

from saliq.core.errors import SettingsError
from saliq.engine.core import stream_reply
from saliq.engine.detokenizer import Detokenizer
from saliq.engine.sampling import SamplingParams

PROMPT = [40, 50, 60]


def reply_of(model, prompt=PROMPT, **settings):
    texts = []
    reply = stream_reply(model, tiny_tokenizer(), prompt, SamplingParams(**settings), texts.append)
    return reply, texts


def test_characters_arrive_whole():
    tokenizer = tiny_tokenizer()
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("日本語"))
    texts = [detokenizer.add(token) for token in tokenizer.encode(f"é{END} 🙂 .")]
    assert texts == ["", "é", "", " ", "", "", "", "🙂", " ", "."]


def test_spaces_between_words_are_kept():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "</s>": 2}, "</s>"))
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    detokenizer = Detokenizer(tokenizer, [0])
    assert [detokenizer.add(token) for token in (1, 2, 0)] == [" b", "", " a"]


def test_the_stream_is_what_transformers_generates():
    model = tiny_model()
    model.generation_config.repetition_penalty = 1.5
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=24)[0, 3:].tolist()
    reply, texts = reply_of(model, max_new_tokens=24)
    assert (list(reply.tokens), reply.ended_by) == (expected, "limit")
    assert len(texts) > 1
    assert "".join(texts) == tiny_tokenizer().decode(expected)


def test_sampling_settings_override_the_generation_config():
    model = tiny_model()
    model.generation_config.max_new_tokens = 12
    greedy = reply_of(model)[0]
    sampled = reply_of(model, temperature=2, seed=1)[0]
    assert len(greedy.tokens) == 12
    assert sampled != greedy
    assert reply_of(model, temperature=2, seed=2)[0] != sampled
    model.generation_config.update(do_sample=True, temperature=2.0)
    assert reply_of(model, seed=1)[0] == sampled
    assert reply_of(model, temperature=0)[0] == greedy
    assert reply_of(model, top_p=1e-9)[0] == greedy


def test_an_end_token_ends_the_reply():
    model = tiny_model()
    first = reply_of(model, max_new_tokens=1)[0].tokens
    model.generation_config.eos_token_id = list(first)
    reply = reply_of(model, max_new_tokens=5)[0]
    assert (reply.tokens, reply.ended_by) == (first, "model")


def test_the_context_is_never_exceeded():
    model = tiny_model("gpt2", max_position_embeddings=16)
    model.generation_config.suppress_tokens = [0]
    reply = reply_of(model, [7] * 13)[0]
    assert (len(reply.tokens), reply.ended_by) == (3, "context")
    with pytest.raises(SettingsError, match="16 tokens, and the model's context of 16"):
        reply_of(model, [7] * 16)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_p": 1.5},
        {"seed": 1 << 64},
    ],
)
def test_impossible_settings(settings):
    with pytest.raises(SettingsError, match=next(iter(settings)).replace("_", "-")):
        SamplingParams(**settings)
