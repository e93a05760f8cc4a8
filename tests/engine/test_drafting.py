"""Drafts save passes, and change no reply."""

import copy

import pytest
import torch
from engine.runs import assert_as_generated, greedy, random_prompt, run
from tiny import RECURRENT, remembering, save_tiny, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.core import Engine
from saliq.engine.drafting import DraftModel, PromptLookup
from saliq.engine.request import Request
from saliq.engine.sampling import SamplingParams

WINDOWS = {"sliding_window": 8, "head_dim": 16}


def confident(family, device, **options):
    """A draft model goes on only while it is sure of itself."""
    model = tiny_model(family, max_position_embeddings=1024, **options).to(device)
    model.get_output_embeddings().weight.data *= 8
    model.generation_config.suppress_tokens = [0]
    return remembering(model)


def drafter_like(model, noise):
    draft = copy.deepcopy(model)
    weight = draft.get_output_embeddings().weight.data
    weight += noise * weight.std() * torch.randn_like(weight)
    return DraftModel(draft, model.config.vocab_size, CacheSettings())


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mistral", WINDOWS), ("qwen3_5_text", RECURRENT)]
)
def test_a_draft_model_changes_no_reply(device, family, options, runs_ahead):
    model, replies = confident(family, device, **options), []
    for drafter in None, drafter_like(model, 0.3):
        engine = Engine(model, tiny_tokenizer(), 2, drafter=drafter)
        engine.runs_ahead = runs_ahead
        sampling = SamplingParams(40, 1.5, 0.7, seed=1, top_k=0, frequency_penalty=0.5)
        requests = [greedy(random_prompt(110), 40), Request(random_prompt(600), sampling, 1024)]
        written = run(engine, dict(zip(requests, (0, 12), strict=True)))
        replies.append([outputs[-1].reply for outputs in written.values()])
    assert replies[0] == replies[1]
    assert 10 < engine.num_accepted < engine.num_drafted
    assert_as_generated(model, requests[0], written[requests[0]])


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_lookup_guesses_a_repetition(device, passes, runs_ahead):
    model = confident("llama", device)
    model.generation_config.sequence_bias = [
        [[at, 10 + (at - 9) % 20], 1e4] for at in range(10, 30)
    ]
    engine = Engine(model, tiny_tokenizer(), drafter=PromptLookup(model.device))
    engine.runs_ahead = runs_ahead
    request = greedy([*range(10, 30), 99, 10], 60)
    passes.clear()
    outputs = run(engine, {request: 0})[request]
    assert [output.token for output in outputs] == [10 + at % 20 for at in range(1, 61)]
    assert len(passes) < 20


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("qwen3_5_text", RECURRENT)])
def test_a_reply_ends_in_the_middle_of_its_drafts(device, family, options):
    model = confident(family, device, **options)
    engine = Engine(model, tiny_tokenizer(), drafter=drafter_like(model, 0))
    whole = greedy(random_prompt(9), 12)
    tokens = run(engine, {whole: 0})[whole][-1].reply.tokens
    assert engine.num_accepted > 5
    for count in range(2, 8):
        ends = [tokens[count]]
        request = Request(whole.prompt, SamplingParams(12, 0, stop_token_ids=ends), 99)
        reply = run(engine, {request: 0})[request][-1].reply
        assert reply.tokens == tokens[: tokens.index(*ends) + 1]
        later = greedy([*whole.prompt, *reply.tokens, 9], 3)
        assert_as_generated(model, later, run(engine, {later: 0})[later])


def test_a_model_that_cannot_draft_is_refused():
    with pytest.raises(SettingsError, match="recurrent states"):
        DraftModel(tiny_model("lfm2", layer_types=["conv", "full_attention"]), 9, CacheSettings())


def test_the_command_takes_a_draft_with_the_same_tokens(tmp_path):
    model, draft = save_tiny(tmp_path / "model"), save_tiny(tmp_path / "draft", "qwen3")

    def generate(*options):
        usual = ["--prompt", "Hi", "--max-new-tokens", "9", "--temperature", "0"]
        return CliRunner().invoke(app, ["generate", str(model), *usual, *map(str, options)])

    results = [generate("--draft", one) for one in ("none", "lookup", draft)]
    assert {(result.exit_code, result.stdout) for result in results} == {(0, results[0].stdout)}
    assert generate("--kv-cache", "fp8").exit_code == 0
    words = draft / "tokenizer.json"
    words.write_text(words.read_text().replace('"~":', '"~~":'))
    assert "other tokens" in str(generate("--draft", draft).exception)
