"""Several results from one command."""

import pytest
from crashes import Stored
from runs import ROWS, quantize, weight_bytes
from tiny import save_tiny
from typer.testing import CliRunner

import saliq
from saliq.cli import app

MEASURING = "Measuring which errors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), hidden_size=256, num_hidden_layers=1)


def several(source, out, schemes, **options):
    return quantize(source, out, **{"scheme": schemes, "group_size": None} | options)


def test_each_is_what_it_would_be_alone(source, tmp_path):
    found = several(source, tmp_path / "all", ["int3", "nvfp4a16", "mlp=fp8"], calib=iter(ROWS))
    assert list(found["results"]) == ["int3", "nvfp4a16"]
    assert {path.name for path in (tmp_path / "all").iterdir()} == {"int3", "nvfp4a16"}
    for name, options in (("int3", {"bits": 3}), ("nvfp4a16", {})):
        several(source, tmp_path / name, "mlp=fp8" if options else f"{name},mlp=fp8", **options)
        assert weight_bytes(tmp_path / name) == weight_bytes(tmp_path / "all" / name)


def test_mixes_share_one_fisher_pass_even_over_an_interruption(source, tmp_path, capsys):
    arguments = source, tmp_path / "all", ["q4_k_m", "q2_k"]
    with pytest.raises(KeyboardInterrupt):
        several(*arguments, progress=True, on_block=Stored(after=1))
    several(*arguments, progress=True)
    assert capsys.readouterr().err.count(MEASURING) == 1
    several(source, tmp_path / "alone", "q2_k")
    files = (tmp_path / folder / "model-Q2_K.gguf" for folder in ("alone", "all/q2_k"))
    assert len({file.read_bytes() for file in files}) == 1


def test_the_command_ends_with_a_page_that_compares_them(source, tmp_path):
    schemes = ["--scheme", "int8", "--scheme", "int2", "--scheme", "fp8"]
    arguments = ["quantize", str(source), str(tmp_path), "--effort", "rtn", *schemes]
    said = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert said.count("Held-out KL") == 3
    page = (tmp_path / "saliq-report.html").read_text()
    assert said.split()[-1] == str(tmp_path / "saliq-report.html")
    assert page.count("<circle") == 3 and page.index("<th>int2") < page.index("<th>int8")
    assert CliRunner().invoke(app, arguments).exit_code == 0
    (tmp_path / "int2/saliq-report.json").write_text('{"schema_version": 1}')
    with pytest.raises(saliq.OutputError, match="damaged"):
        saliq.report(tmp_path)


def test_what_the_last_is_refused_for_is_said_first(tmp_path):
    source = save_tiny(tmp_path / "source", "gpt2")
    with pytest.raises(saliq.SettingsError, match="GGUF is for"):
        several(source, tmp_path / "out", ["int4", "q4_k_m"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_folder_with_a_single_result_is_left_alone(source, tmp_path, is_finished):
    try:
        quantize(source, tmp_path, effort="rtn", on_block=Stored(None if is_finished else 1))
    except KeyboardInterrupt:
        assert not is_finished
    before = set(tmp_path.rglob("*"))
    with pytest.raises(saliq.OutputError, match="did not write"):
        several(source, tmp_path, ["int4", "int8"], overwrite=True)
    assert set(tmp_path.rglob("*")) == before
