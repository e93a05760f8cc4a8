"""Replacing a result loses neither the user's files nor, until the end, the model."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from runs import all_bytes, quantize, weight_bytes

import saliq
from saliq.quantization.output import damaged_files

REPORT, RECORD, ASIDE = "saliq-report.json", "saliq-conversion.json", "saliq-replaced"


@pytest.fixture
def carded(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "carded")
    (folder / "README.md").write_text("Their card.")
    return folder


@pytest.fixture(params=["quantize", "convert"])
def write(request, tmp_path):
    """Makes a result of a float model, by either command."""
    numbers = itertools.count()

    def run(source, out, **options):
        overwrite = options.pop("overwrite", False)
        if request.param == "quantize":
            return quantize(source, out, effort="rtn", overwrite=overwrite, **options)
        quantize(source, packed := tmp_path / f"packed-{next(numbers)}", effort="rtn", **options)
        return saliq.convert(packed, out, overwrite=overwrite)

    return run


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def as_first_release(out):
    file = out / REPORT if (out / REPORT).exists() else out / RECORD
    account = json.loads(file.read_text())
    del account["digests"]
    file.write_text(json.dumps(account))


@pytest.mark.parametrize("has_digests", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_edits_are_kept(carded, out, write, has_digests):
    write(carded, out)
    if not has_digests:
        as_first_release(out)
    old = weight_bytes(out)
    (out / "README.md").write_text("My own card")  # Of the same size.
    edit(out / "generation_config.json", temperature=0.5)
    edit(out / "config.json", max_position_embeddings=4096)
    mine = {name: (out / name).read_bytes() for name in ("README.md", "generation_config.json")}
    config = (out / "config.json").read_bytes()
    assert damaged_files(out) == []

    for seed in (1, 2):
        write(carded, out, overwrite=True, symmetric=True, seed=seed)
        assert {name: (out / name).read_bytes() for name in mine} == mine
        assert all_bytes(out / ASIDE) == {Path("config.json"): config}
    assert weight_bytes(out) != old
    assert damaged_files(out) == []


@pytest.mark.slow
def test_another_model_gets_its_own_settings(source, carded, out, write):
    write(source, out)
    (out / "README.md").write_text("Written by me.")
    edit(out / "generation_config.json", temperature=0.5)
    mine = (out / "generation_config.json").read_bytes()
    edit(carded / "generation_config.json", eos_token_id=7)
    write(carded, out, overwrite=True)
    assert (out / "README.md").read_text() == "Written by me."
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == 7
    assert all_bytes(out / ASIDE) == {Path("generation_config.json"): mine}


@pytest.mark.slow
def test_an_untouched_result_is_replaced_whole(source, carded, tmp_path, out, write):
    write(carded, out)
    write(source, out, overwrite=True, symmetric=True)
    write(source, tmp_path / "fresh", symmetric=True)
    assert all_bytes(out).keys() == all_bytes(tmp_path / "fresh").keys()


def test_nothing_is_written_through_a_link(carded, tmp_path, out):
    quantize(carded, out, effort="rtn")
    (carded / "additional_chat_templates").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (carded / "additional_chat_templates/tools.jinja").write_text("theirs")
    (elsewhere / "tools.jinja").write_text("mine")
    (out / "additional_chat_templates").symlink_to(elsewhere)
    quantize(carded, out, effort="rtn", overwrite=True)
    assert (elsewhere / "tools.jinja").read_text() == "mine"
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "theirs"


def test_the_old_model_outlives_a_failed_run(source, out, unbroken, interrupt):
    quantize(source, out, effort="rtn")
    old = all_bytes(out)
    solved = interrupt(source, out, overwrite=True)
    assert old.items() <= all_bytes(out).items()
    saliq.load(out, device="cpu")
    quantize(
        source, out, effort="rtn", on_block=solved
    )  # That job is finished, and the other's work is not its own.
    del solved[:]
    quantize(source, out, overwrite=True, on_block=solved)
    assert solved == [2]
    assert weight_bytes(out) == unbroken


@pytest.mark.slow
def test_a_crash_at_any_step_of_the_swap(carded, tmp_path, out, monkeypatch):
    quantize(carded, out, effort="rtn", symmetric=True)
    (out / "README.md").write_text("Mine.")
    edit(out / "config.json", use_cache=False)
    old, states = weight_bytes(out), []

    def recorded(real):
        def change(path, *rest, **options):
            is_sealed = (out / "saliq-unfinished/manifest.json").exists()
            if is_sealed and any(Path(p).parent == out for p in (path, *rest)):
                states.append(shutil.copytree(out, tmp_path / f"state-{len(states)}"))
            return real(path, *rest, **options)

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, recorded(getattr(os, name)))
        quantize(carded, out, effort="rtn", overwrite=True)
    assert len(states) > 15
    for state in states:
        assert not (state / "config.json").exists() or weight_bytes(state) == old
        quantize(carded, state, effort="rtn", overwrite=True)
        assert all_bytes(state) == all_bytes(out)


def zero_a_quarter(file):
    content = bytearray(file.read_bytes())
    quarter = len(content) // 4
    content[2 * quarter : 3 * quarter] = bytes(quarter)
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", zero_a_quarter),
        ("saliq-scales.tensors", zero_a_quarter),
        ("tokenizer.json", Path.unlink),
        ("tokenizer.json", zero_a_quarter),
        ("chat_template.jinja", zero_a_quarter),
        (REPORT, zero_a_quarter),
    ],
)
def test_a_damaged_result_is_not_finished(source, finished, out, name, harm):
    harm(shutil.copytree(finished, out) / name)
    with pytest.raises(saliq.OutputError, match=f"{name}.*--overwrite"):
        quantize(source, out)
    quantize(source, out, overwrite=True)
    assert damaged_files(out) == []
    assert name == REPORT or (out / name).read_bytes() == (finished / name).read_bytes()


def test_a_damaged_conversion(finished, out):
    saliq.convert(finished, out)
    zero_a_quarter(out / "model.safetensors")
    (found,) = damaged_files(out)
    assert "model.safetensors is damaged" in found


def test_a_removed_card_is_no_damage(carded, out):
    report = quantize(carded, out, effort="rtn")
    (out / "README.md").unlink()
    assert quantize(carded, out, effort="rtn") == report
