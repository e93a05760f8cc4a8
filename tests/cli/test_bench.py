import json
import time

import pytest
import transformers
from runtime.checkpoints import edit_json, save_packed
from tiny import save_tiny
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import SettingsError
from saliq.evaluation.kernel_check import TOLERANCE, Workload
from saliq.kernels import choice

SHORT = ("--prompt-tokens", "6", "--new-tokens", "4", "--repeats", "1", "--device", "cpu")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def test_beside_the_original(tmp_path):
    save_packed(tmp_path / "packed")
    # Every token would end the reply.
    edit_json(
        tmp_path / "packed/generation_config.json", eos_token_id=list(range(264)), num_beams=2
    )
    result = bench(
        tmp_path / "packed", "--against", save_tiny(tmp_path / "float"), "--json", *SHORT
    )
    packed, original = json.loads(result.stdout)["models"]
    assert packed["weight_bytes"] < original["weight_bytes"] < original["memory_bytes"]
    assert packed["path"].startswith("fast") and "blocks" in packed["path"]
    kernels = [model["rates"][0]["decode_kernels"] for model in (packed, original)]
    assert kernels == [["cpu-exact"], ["PyTorch"]]


def test_the_rates_count_what_was_read_and_written(tmp_path, monkeypatch):
    """On this clock a prompt takes two seconds, and a batch's next tokens half of one."""
    now, usual = [0.0], transformers.BloomModel.forward

    def forward(model, input_ids, **options):
        now[0] += 2 if input_ids.shape[1] > 1 else 0.5
        return usual(model, input_ids, **options)

    monkeypatch.setattr(transformers.BloomModel, "forward", forward)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    sampled = ("--temperature", 0.5, "--top-p", 0.9)
    shown = bench(save_tiny(tmp_path, "bloom"), "--batch", 7, *sampled, *SHORT).stdout
    for line in (
        "Prefill     3.0",
        "Decode      14.0",
        "Overall     1.8",
        "ordinary: it does not",
    ):
        assert line in shown


def test_too_many_tokens_are_refused_before_loading(tmp_path):
    save_tiny(tmp_path)
    for options in ("--prompt-tokens", 500), ("--batch", 10**9):
        assert isinstance(bench(tmp_path, *options).exception, SettingsError)
    assert bench(tmp_path, "--new-tokens", 1).exit_code == 2


@pytest.fixture
def small_weights(monkeypatch):
    monkeypatch.setattr(Workload, "for_device", lambda _: Workload(512, (1, 70), 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_are_checked_and_timed(small_weights, device):
    result = bench("--kernels", "--json", "--device", device)
    assert result.exit_code == 0, result.output
    trials = json.loads(result.stdout)["trials"]
    chosen = [(trial["scheme"], trial["rows"]) for trial in trials if trial["is_chosen"]]
    schemes = [f"int{bits}" for bits in (4, 2, 3, 5, 6, 8)]
    schemes += ["nvfp4a16", "mxfp4", "fp8", "w8a8", "w4afp8"] * (device == "cuda")
    assert chosen == [(scheme, rows) for scheme in schemes for rows in (1, 70)]
    for trial in trials:
        assert trial["kernel"] != "portable" and trial["microseconds"] > 0
        assert 0 < trial["error"] < TOLERANCE


@pytest.mark.parametrize("fault", ["wrong results", "illegal address"])
def test_a_kernel_that_fails_is_named_and_the_rest_are_still_tried(
    small_weights, monkeypatch, fault
):
    def multiply(x, weight, bias):
        if weight.out_features % 2 and fault != "wrong results":
            raise RuntimeError(fault)
        result = choice.PORTABLE.multiply(x, weight, bias)
        result[-1, -1] *= 1 - 100 * (weight.out_features % 2)  # Only at the edge of an odd shape.
        return result

    faulty = choice.PORTABLE._replace(name="faulty", multiply=multiply)
    monkeypatch.setattr(choice, "built", lambda _: [faulty, choice.PORTABLE])
    result = bench("--kernels", "--device", "cpu")
    assert result.exit_code == 1
    assert result.stdout.count(f"FAILED: {fault}") == result.stdout.count("fallback") == 12


def test_it_takes_a_model_or_the_kernels(tmp_path):
    assert bench().exit_code == bench(tmp_path, "--kernels").exit_code == 2
