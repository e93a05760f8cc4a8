import json
import sys

import pytest
import transformers
from evaluation.benchmarks_at_hand import ROWS, accuracy, hub, usual_perplexity, write_task
from runtime.checkpoints import save_packed
from tiny import tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import CalibrationError, SettingsError
from saliq.evaluation import run_tasks, wikitext


@pytest.fixture
def dense(tmp_path):
    return save_packed(tmp_path / "model", tiny_model(max_position_embeddings=48))


def test_wikitext_from_the_hub_or_a_file(tmp_path, dense, monkeypatch, caplog):
    with hub(monkeypatch, tmp_path / "cache"):
        found = run_tasks(tmp_path / "model", "wikitext", device="cpu").wikitext
    assert (found.windows, found.length) == (3, 48)
    assert found.perplexity == pytest.approx(usual_perplexity(dense, tiny_tokenizer(), 48), 1e-4)
    assert "the model's context, and not 2048" in caplog.text
    (tmp_path / "copy.txt").write_text("\n\n".join(ROWS))
    copied = run_tasks(tmp_path / "model", "wikitext", text=tmp_path / "copy.txt", device="cpu")
    assert copied.wikitext == found


def test_windows_hold_2048_tokens_of_a_longer_context():
    model = tiny_model(max_position_embeddings=4096, num_hidden_layers=1)
    found = wikitext.perplexity(model, tiny_tokenizer(), "a b " * 1100)
    assert (found.windows, found.length) == (2, 2048)
    with pytest.raises(CalibrationError, match="too few"):
        wikitext.perplexity(model, tiny_tokenizer(), "a b")


@pytest.mark.slow
def test_the_command_runs_both_kinds_of_task(tmp_path, dense, monkeypatch):
    pytest.importorskip("lm_eval")
    tasks = f"wikitext, {write_task(tmp_path, monkeypatch)}"
    command = ["eval", str(tmp_path / "model"), "--tasks", tasks, "--batch-size", "4", "--json"]
    with hub(monkeypatch, tmp_path / "cache"):
        result = CliRunner().invoke(app, [*command, "--device", "cpu"], catch_exceptions=False)
    scores = json.loads(result.stdout)["tasks"]
    assert scores["wikitext"]["windows"] == 3
    expected = accuracy(dense, tiny_tokenizer())
    assert 0 < expected < 1
    assert scores["harness"]["results"]["sums"]["acc,none"] == pytest.approx(expected)


def test_tasks_are_checked_before_the_model_is_read(tmp_path, dense, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    with hub(monkeypatch, tmp_path, None), pytest.raises(CalibrationError, match="--text FILE"):
        run_tasks(tmp_path / "model", "wikitext")
    for tasks, options, message in [
        (" ,", {}, "names no task"),
        ("absent.yaml", {}, "No such task file"),
        ("piqa", {"batch_size": 0}, "at least 1"),
    ]:
        with pytest.raises(SettingsError, match=message):
            run_tasks(tmp_path / "model", tasks, **options)
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(SettingsError, match=r"\.\[harness\]"):
        run_tasks(tmp_path / "model", "piqa")


@pytest.mark.gpu
def test_wikitext_on_a_gpu(tmp_path, dense):
    (text := tmp_path / "copy.txt").write_text("\n\n".join(ROWS))
    found = run_tasks(tmp_path / "model", "wikitext", text=text, dtype="float16").wikitext
    assert found.perplexity == pytest.approx(usual_perplexity(dense, tiny_tokenizer(), 48), 0.01)
