"""A source that changes under a run stops it, and no work that saw the change is kept."""

import os
import shutil

import peft
import pytest
import transformers
from crashes import Stored
from runs import edit_tensors, quantize, weight_bytes
from tiny_vila import save_tiny_vila

import saliq
from saliq.conversion.staging import Staging
from saliq.quantization import job
from saliq.quantization.sensitivity.fisher_pass import FisherPass


@pytest.fixture
def live(source, tmp_path):
    return shutil.copytree(source, tmp_path / "live")


@pytest.fixture
def other(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "other")
    edit_tensors(folder, lambda tensors: [tensor.mul_(1.25) for tensor in tensors.values()])
    return folder / "model.safetensors"


def rewrite(file, content):
    """In place, and with its old time, as `rsync --inplace -t` would."""
    facts = file.stat()
    with file.open("r+b") as stream:
        stream.write(content)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def before(monkeypatch, owner, name, change, call=0):
    real, calls = getattr(owner, name), []

    def changed(*arguments, **options):
        if len(calls) == call:
            change()
        calls.append(None)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, changed)


def restore(source, live):
    shutil.copytree(source, live, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "how",
    [
        "in place",
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("renamed", "removed", "put back")),
    ],
)
def test_weights_replaced_between_blocks(source, live, other, out, unbroken, how):
    file = live / "model.safetensors"

    def change():
        if how == "renamed":
            other.replace(file)
        elif how == "removed":
            file.unlink()
        else:
            rewrite(file, other.read_bytes())
        if how == "put back":
            rewrite(file, (source / file.name).read_bytes())

    solved = Stored(1, change)
    with pytest.raises(saliq.ModelError, match=r"changed during the run.*model\.safetensors"):
        quantize(live, out, on_block=solved)
    assert [path.name for path in out.rglob("block-*.json")] == ["block-00000.json"]
    if how in ("renamed", "in place"):
        with pytest.raises(saliq.OutputError, match="weights changed"):
            quantize(live, out, on_block=solved)
    restore(source, live)
    quantize(live, out, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == unbroken


@pytest.mark.parametrize(("owner", "name"), [(job, "scan"), (Staging, "add_weights")])
def test_before_and_after_the_blocks(source, live, other, out, unbroken, monkeypatch, owner, name):
    before(monkeypatch, owner, name, lambda: other.replace(live / other.name))
    with pytest.raises(saliq.ModelError, match="changed during the run"):
        quantize(live, out)
    assert not (out / "config.json").exists()
    restore(source, live)
    quantize(live, out)
    assert weight_bytes(out) == unbroken


@pytest.mark.slow
def test_during_the_fisher_pass(source, live, other, tmp_path, out, monkeypatch):
    options = {"target_bits": 4.0, "effort": "awq", "samples": 2}
    quantize(source, tmp_path / "whole", **options)
    before(monkeypatch, FisherPass, "_go_back", lambda: other.replace(live / other.name), call=1)
    with pytest.raises(saliq.ModelError, match="changed during the run"):
        quantize(live, out, **options)
    assert [path.name for path in out.rglob("found-*.json")] == ["found-00002.json"]
    restore(source, live)
    quantize(live, out, **options)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_side_file(live, out, name):
    solved = Stored(1, lambda: rewrite(live / name, (live / name).read_bytes() + b" "))
    with pytest.raises(saliq.ModelError, match=f"changed during the run.*{name}"):
        quantize(live, out, effort="rtn", on_block=solved)


@pytest.mark.slow
def test_a_vila_tower(tmp_path, out):
    tower = save_tiny_vila(tmp_path / "vila") / "vision_tower/model.safetensors"
    solved = Stored(1, lambda: rewrite(tower, tower.read_bytes()[:-2] + b"\0\0"))
    with pytest.raises(saliq.ModelError, match=r"changed during the run.*vision_tower"):
        quantize(tmp_path / "vila", out, effort="rtn", on_block=solved)


def test_the_card_and_a_trainers_files_may_change(live, out, unbroken):
    def write(text):
        for name in ("README.md", "trainer_state.json"):
            (live / name).write_text(text)

    write("Early.")
    solved = Stored(1, lambda: write("Late."))
    quantize(live, out, on_block=solved)
    assert weight_bytes(out) == unbroken


@pytest.mark.parametrize("name", ["converted", "x.pt"])
def test_the_source_of_a_conversion(finished, tmp_path, monkeypatch, name):
    shard = shutil.copytree(finished, tmp_path / "live") / "model.safetensors"
    content = shard.read_bytes()[:-2] + b"\0\0"
    before(
        monkeypatch, shutil, "disk_usage", lambda: rewrite(shard, content)
    )  # All is opened by then.
    with pytest.raises(saliq.ModelError, match=r"changed during the run.*model.safetensors"):
        saliq.convert(tmp_path / "live", tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.slow
def test_an_adapter(source, tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    solved = Stored(1, lambda: tuned.save_pretrained(adapter))
    with pytest.raises(saliq.ModelError, match=r"changed during the run.*adapter_"):
        quantize(source, out, effort="rtn", adapter=adapter, on_block=solved)
