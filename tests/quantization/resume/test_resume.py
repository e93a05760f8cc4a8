"""No work is lost, and a resumed run ends with the bytes of an unbroken one."""

import errno
import itertools
import shutil
import signal

import pytest
import torch
import transformers
from crashes import (
    Stored,
    ctrl_c_once_written,
    exhaust_memory,
    in_child,
    inside_the_model,
    killed_at,
    out_of_room,
)
from runs import ROWS, all_bytes, edit_tensors, quantize, weight_bytes
from tiny import save_tiny, tiny_model

import saliq
from saliq.conversion import staging
from saliq.quantization.resume.snapshots import CatchUp

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def is_loadable(folder):
    return (folder / "config.json").exists()


@pytest.mark.slow
def test_kill_before_every_change_on_disk(tmp_path):
    source = save_tiny(tmp_path / "source")
    options = {"device": "cpu", "samples": 2}
    quantize(source, tmp_path / "whole", **options)
    whole = weight_bytes(tmp_path / "whole")
    for step in itertools.count():
        out = tmp_path / f"out-{step}"
        if not (status := in_child(killed_at, step, source, out, options)):
            break
        assert status == -signal.SIGKILL
        assert not is_loadable(out) or weight_bytes(out) == whole
        quantize(source, out, **options)
        assert weight_bytes(out) == whole
        assert all_bytes(out).keys() == all_bytes(tmp_path / "whole").keys()
    assert step > 20


@pytest.mark.parametrize("step", [0, 1, 5, 11, 14])
@pytest.mark.slow
def test_kill_while_overwriting(source, tmp_path, out, step):
    quantize(source, out, effort="rtn")
    old = weight_bytes(out)
    options = {"device": "cpu", "overwrite": True, "samples": 2}
    assert in_child(killed_at, step, source, out, options) == -signal.SIGKILL
    assert is_loadable(out) and weight_bytes(out) == old
    quantize(source, out, **options)
    quantize(source, tmp_path / "whole", **options)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize("snapshots", [True, False])
@pytest.mark.parametrize(
    ("family", "effort", "sizes"),
    [
        ("llama", "standard", {}),
        pytest.param("qwen2", "awq", {"dtype": torch.bfloat16}, marks=pytest.mark.slow),
        pytest.param("gpt2", "standard", {}, marks=pytest.mark.slow),
        pytest.param("llama", "rtn", {}, marks=pytest.mark.slow),
        pytest.param(
            "qwen2_moe",
            "standard",
            MIXTURE | {"shared_expert_intermediate_size": 64},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gpt_oss", "awq", {"num_local_experts": 4, "head_dim": 16}, marks=pytest.mark.slow
        ),
    ],
)
def test_ctrl_c(tmp_path, out, interrupt, monkeypatch, family, effort, sizes, snapshots):
    source = save_tiny(tmp_path / "source", family, num_hidden_layers=3, **sizes)
    whole = quantize(source, tmp_path / "whole", effort=effort)
    monkeypatch.setattr(CatchUp, "snapshot_is_due", lambda *_: snapshots)
    solved = interrupt(source, out, effort=effort)
    assert bool(list(out.rglob("*.streams"))) == snapshots

    report = quantize(source, out, effort=effort, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")
    assert (report["held_out"], report["layers"]) == (whole["held_out"], whole["layers"])


@pytest.mark.parametrize(
    "error", [ValueError(), OSError(errno.ENOSPC, ""), torch.OutOfMemoryError()]
)
def test_what_on_block_raises_stops_the_run_and_reaches_the_caller(source, out, unbroken, error):
    calls = []

    def on_block(index, count):
        calls.append((index, count, len(list(out.rglob("block-*.json")))))
        if index == 1:
            raise error

    with pytest.raises(type(error)) as caught:
        quantize(source, out, on_block=on_block)
    assert caught.value is error
    quantize(source, out, on_block=on_block)
    assert calls == [(0, 3, 1), (1, 3, 2), (2, 3, 3)]
    assert weight_bytes(out) == unbroken


def test_on_block_must_be_a_function(source, out):
    with pytest.raises(saliq.SettingsError, match="on_block"):
        quantize(source, out, on_block=True)


def test_out_of_memory_once(source, out, unbroken, capsys):
    solved = Stored()
    with inside_the_model(out, "block-00001.json", exhaust_memory):
        quantize(source, out, progress=True, on_block=solved)
    assert "Memory ran out. Going on" in capsys.readouterr().err
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == unbroken


def test_out_of_memory_whatever_is_tried(source, out, unbroken, interrupt, capsys):
    solved = interrupt(source, out)
    with (
        inside_the_model(out, "journal.json", exhaust_memory, times=100),
        pytest.raises(saliq.ResourceError, match=r"Memory ran out.*same command"),
    ):
        quantize(source, out, on_block=solved, progress=True)
    assert "Memory ran out. Going on" in capsys.readouterr().err
    quantize(source, out, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == unbroken


@pytest.mark.parametrize("limit", [100, 10_000, 100_000])
@pytest.mark.slow
def test_the_system_refuses_a_write(source, tmp_path, out, limit):
    quantize(source, tmp_path / "whole", device="cpu")
    assert in_child(out_of_room, limit, source, out) == 28
    assert not is_loadable(out)
    quantize(source, out, device="cpu")
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


def test_disk_fills_halfway(source, out, unbroken, monkeypatch):
    real = staging.save_file

    def save_file(tensors, path, **options):
        if path.name.startswith("block-00002"):
            path.write_bytes(b"torn")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(tensors, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "save_file", save_file)
        with pytest.raises(saliq.ResourceError, match="disk is full"):
            quantize(source, out)
    assert len(list(out.rglob("block-*.json"))) == 2
    quantize(source, out)
    assert weight_bytes(out) == unbroken


@pytest.mark.parametrize("name", ["block-00000.shard", "block-00001.replay", "block-00001.json"])
def test_damaged_work_is_done_again(source, out, unbroken, interrupt, name):
    interrupt(source, out)
    damaged = next(out.rglob(name))
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"corrupted")
    quantize(source, out)
    assert weight_bytes(out) == unbroken


def test_source_and_output_may_move(source, tmp_path, out, unbroken, interrupt):
    solved = interrupt(source, out)
    quantize(
        shutil.copytree(source, tmp_path / "copy"), out.rename(tmp_path / "moved"), on_block=solved
    )
    assert solved == [0, 1, 2]
    assert weight_bytes(tmp_path / "moved") == unbroken


def test_model_in_memory_resumes(out, interrupt, tmp_path):
    model = tiny_model(num_hidden_layers=3)
    quantize(model, tmp_path / "whole")
    solved = interrupt(model, out)
    quantize(model, out, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


def test_finished_job_says_so(source, finished, capsys):
    before = all_bytes(finished)
    report = quantize(source, finished, progress=True)
    assert "already finished" in capsys.readouterr().err
    assert report["layers"]
    assert all_bytes(finished) == before


def test_finished_job_that_lost_a_shard(source, finished, out):
    shutil.copytree(finished, out)
    (out / "model.safetensors").unlink()
    with pytest.raises(saliq.OutputError, match=r"model.safetensors.*--overwrite"):
        quantize(source, out)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"group_size": 64}, "--group-size was 32 and is now 64"),
        ({"effort": "awq"}, "--effort"),
        ({"symmetric": True}, "--symmetric"),
        ({"samples": 4}, "--samples"),
        ({"seed": 1}, "--seed"),
        ({"skip": "down_proj"}, "--skip"),
        ({"calib": [row[::-1] for row in ROWS]}, "--calib"),
    ],
)
def test_changed_settings_are_refused_by_name(source, finished, out, interrupt, change, named):
    interrupt(source, out, blocks=1)
    for folder in (out, finished):
        before = all_bytes(folder)
        with pytest.raises(saliq.OutputError, match=named):
            quantize(source, folder, **change)
        assert all_bytes(folder) == before


def test_changed_weights_are_refused(source, tmp_path, out, interrupt):
    copy = shutil.copytree(source, tmp_path / "copy")
    interrupt(copy, out, blocks=1)
    edit_tensors(copy, lambda t: t["model.layers.2.mlp.up_proj.weight"][5, 5].add_(1e-3))
    with pytest.raises(saliq.OutputError, match="weights changed"):
        quantize(copy, out)


def test_overwrite_resumes_the_same_job(source, out, unbroken, interrupt):
    solved = interrupt(source, out, overwrite=True)
    quantize(source, out, overwrite=True, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == unbroken


def test_unfinished_run_is_no_model(source, out, interrupt):
    interrupt(source, out)
    assert not list(out.rglob("*.safetensors"))
    with pytest.raises(saliq.ModelError, match="unfinished"):
        saliq.load(out)
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(out)


def test_two_runs_cannot_share_a_folder(source, out, unbroken):
    refusals = []

    def second_run():
        with pytest.raises(saliq.OutputError, match="Another saliq run") as refusal:
            quantize(source, out, overwrite=True)
        refusals.append(refusal)

    solved = Stored(1, second_run)
    quantize(source, out, on_block=solved)
    assert refusals
    assert weight_bytes(out) == unbroken


def change_a_digit(file, after):
    head, tail = file.read_text().split(after, 1)
    digit = next(index for index, sign in enumerate(tail) if sign.isdigit())
    file.write_text(f"{head}{after}{tail[:digit]}{int(tail[digit]) % 9 + 1}{tail[digit + 1 :]}")


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("calibration.json", lambda file: file.write_text('{"rows": [[1,')),
        ("calibration.json", lambda file: file.write_text('{"rows": 3}')),
        ("calibration.json", lambda file: change_a_digit(file, '"rows"')),
        ("calibration.json", lambda file: file.unlink()),
        ("journal.json", lambda file: change_a_digit(file, '"batch_tokens"')),
    ],
)
def test_a_damaged_journal_gives_way_to_overwrite(source, out, unbroken, interrupt, name, harm):
    interrupt(source, out, blocks=1)
    harm(next(out.rglob(name)))
    with pytest.raises(saliq.OutputError, match=f"{name}.*--overwrite starts again"):
        quantize(source, out)
    quantize(source, out, overwrite=True)
    assert weight_bytes(out) == unbroken


def test_a_damaged_record_that_still_parses(source, finished, out, interrupt):
    interrupt(source, out)
    change_a_digit(next(out.rglob("block-00001.json")), '"tensors"')
    quantize(source, out, on_block=(solved := Stored()))
    assert solved == [1, 2]
    assert weight_bytes(out) == weight_bytes(finished)


@pytest.mark.parametrize("name", ["manifest.json", "staged-00000", "joined-*.shard"])
def test_damage_after_the_last_block(source, out, unbroken, name):
    with ctrl_c_once_written("manifest.json"):
        quantize(source, out)
    damaged = next(out.rglob(name))
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"corrupted")
    quantize(source, out)
    assert weight_bytes(out) == unbroken
