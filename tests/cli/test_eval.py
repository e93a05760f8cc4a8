import json
from dataclasses import asdict

import pytest
from runtime.checkpoints import save_packed
from tiny import save_tiny
from typer.testing import CliRunner

from saliq.cli import app
from saliq.evaluation import evaluate


@pytest.fixture
def folders(tmp_path):
    save_packed(tmp_path / "quantized")
    return str(tmp_path / "quantized"), str(save_tiny(tmp_path / "original"))


def run(folders, *options, status=0):
    sizes = ["--windows", "1", "--length", "16", "--device", "cpu"]
    result = CliRunner().invoke(
        app, ["eval", folders[0], "--against", folders[1], *sizes, *options]
    )
    assert result.exit_code == status
    return result.stdout


@pytest.mark.parametrize("text", [None, __file__])
def test_json_is_one_object_and_nothing_else(folders, text):
    printed = json.loads(run(folders, "--json", *(["--text", text] if text else [])))
    expected = asdict(evaluate(*folders, text=text, windows=1, length=16, device="cpu"))
    inputs = {"model": folders[0], "against": folders[1], "text": text}
    assert printed == {"schema_version": 1, **inputs, **expected}


def test_max_kl_decides_the_exit_status(folders):
    kl = evaluate(*folders, windows=1, length=16, device="cpu").kl
    for factor, status in ((1.01, 0), (0.99, 3)):
        options = ["--json", "--stream", "--max-kl", str(kl * factor)]
        printed = json.loads(run(folders, *options, status=status))
        assert (printed["passed"], printed["streamed"]) == (status == 0, True)
    for impossible in ("nan", "-1"):
        assert run(folders, "--max-kl", impossible, status=1) == ""


def test_the_table_has_a_row_for_each_kind_and_one_for_all(folders):
    rows = {line.split()[0]: line.split()[1:] for line in run(folders).splitlines()[3:]}
    result = evaluate(*folders, windows=1, length=16, device="cpu")
    assert list(rows) == [*result.by_kind, "all"]
    assert rows["all"] == [
        "75",
        f"{result.perplexity:.3f}",
        f"{result.original_perplexity:.3f}",
        f"{result.kl:.4f}",
        f"{result.top1:.1%}",
    ]


def test_several_models_are_ranked(folders, tmp_path):
    save_packed(tmp_path / "coarser", group_size=-1)
    coarser, (finer, original) = str(tmp_path / "coarser"), folders
    expected = [evaluate(m, original, windows=1, length=16, device="cpu") for m in (coarser, finer)]
    limit = ["--max-kl", str((expected[0].kl + expected[1].kl) / 2)]
    results = json.loads(run((coarser, original), finer, "--json", *limit, status=3))["results"]
    assert [(r["model"], r["kl"], r["passed"]) for r in results] == [
        (coarser, expected[0].kl, False),
        (finer, expected[1].kl, True),
    ]
    table = run((coarser, original), finer)
    assert table.index(finer) < table.index(coarser)
