"""A run fits the memory that it is given, and how it does so leaves no trace in the result."""

import re
from collections import defaultdict
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
import torch
from crashes import Stored, exhaust_memory, inside_the_model, paging
from runs import ROWS, divergence, quantize, weight_bytes
from tiny import save_tiny, tiny_model
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import saliq
from census.configs import tiny_config
from census.specimens import build, random_text
from saliq.quantization.inspection import inspect
from saliq.quantization.memory import budget, fitting
from saliq.quantization.memory.budget import Limits, read_limits
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.memory.paging import Pager
from saliq.quantization.resume.snapshots import CatchUp
from saliq.recipe.efforts import EFFORTS, STANDARD
from saliq.recipe.settings import Recipe
from saliq.solver import rounding

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
SMALL = Chunking(96, 1 << 29)
FRUGAL = replace(SMALL, waits_in_block=False, overlaps_io=False, keeps_routed=False)
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def uneven(rows):
    """Too unlike in length to share one batch."""
    return [row[: len(row) >> index % 3] for index, row in enumerate(rows)]


UNEVEN = uneven(ROWS)


@pytest.fixture
def chunked(monkeypatch):
    """For what no budget leads to with a tiny model on a CPU."""
    return lambda chunking: monkeypatch.setattr(fitting, "fit", lambda *_, **__: chunking)


@pytest.mark.parametrize(
    ("given", "device", "expected"),
    [
        (None, GPU, Limits()),
        ("6GiB", GPU, Limits(device=6 << 30)),
        ("6gib", CPU, Limits(host=6 << 30)),
        (" 1.5 GB", CPU, Limits(host=1_500_000_000)),
        (1000, GPU, Limits(device=1000)),
        ("gpu=6GiB, cpu=512MiB", GPU, Limits(6 << 30, 512 << 20)),
        (["device=6GiB", "host:8GiB"], GPU, Limits(6 << 30, 8 << 30)),
        (["device=6GiB", "host:8GiB"], CPU, Limits(host=6 << 30)),
        ("gpu=6GiB,cpu=8GiB", CPU, Limits(host=8 << 30)),
        ({0: "1GiB", 1: "70GIB", "cpu": "120GiB"}, GPU, Limits(70 << 30, 120 << 30)),
        ("cuda:1=2GiB", GPU, Limits(device=2 << 30)),
    ],
)
def test_limits(given, device, expected):
    assert read_limits(given, device) == expected


@pytest.mark.parametrize("given", ["", "lots", "-1GiB", "6GiBs", "tpu=1GiB", {"cpu": None}, 1.5])
def test_bad_limits(given):
    with pytest.raises(saliq.SettingsError, match="--max-memory"):
        read_limits(given, CPU)


def test_a_container_has_only_its_own_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: Mock(available=100 << 20))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: Mock(rss=50 << 20))
    assert budget.Budget.of(Limits(), CPU).planned.host == 150 << 20


@pytest.mark.parametrize(
    ("family", "effort", "sizes"),
    [
        ("llama", "standard", {}),
        pytest.param("qwen2", "awq", {"dtype": torch.bfloat16}, marks=pytest.mark.slow),
        pytest.param("gpt2", "standard", {}, marks=pytest.mark.slow),
        pytest.param("llama", "rtn", {}, marks=pytest.mark.slow),
        pytest.param("gemma3_text", "standard", {"head_dim": 16}, marks=pytest.mark.slow),
        pytest.param(
            "qwen2_moe",
            "standard",
            MIXTURE | {"shared_expert_intermediate_size": 64},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_where_the_streams_live_changes_no_bit(tmp_path, out, capsys, family, effort, sizes):
    source = save_tiny(tmp_path / "source", family, **sizes)
    expected = quantize(source, tmp_path / "whole", effort=effort, calib=UNEVEN)
    with paging(out):
        report = quantize(source, out, effort=effort, calib=UNEVEN, progress=True)
    assert "one at a time" in capsys.readouterr().err
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")
    assert report["held_out"] == expected["held_out"]


@pytest.mark.parametrize(
    "rooms",
    [{"device_room": 1 << 16, "host_room": 1 << 16}, {"host_room": 1 << 30, "idle_room": 1 << 30}],
)
@pytest.mark.slow
def test_nor_do_the_rooms_that_a_gpu_has_for_them(source, tmp_path, out, chunked, rooms):
    chunked(SMALL)
    quantize(source, tmp_path / "whole")
    chunked(replace(FRUGAL, **rooms))
    quantize(source, out)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize("model_type", ["gemma3n_text", "mamba2", "deepseek_v3", "bloom"])
@pytest.mark.slow
def test_nor_in_blocks_that_take_more_than_hidden_states(tmp_path, out, model_type):
    build(AutoModelForCausalLM, tiny_config(model_type)).save_pretrained(tmp_path / "source")
    options = {"calib": uneven(random_text(10, seed=0).tolist()), "group_size": None}
    quantize(tmp_path / "source", tmp_path / "whole", **options)
    with paging(out):
        quantize(tmp_path / "source", out, **options)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize("snapshots", [True, False])
@pytest.mark.slow
def test_paged_run_resumes(source, tmp_path, out, interrupt, monkeypatch, snapshots):
    quantize(source, tmp_path / "whole", calib=UNEVEN)
    monkeypatch.setattr(CatchUp, "snapshot_is_due", lambda *_: snapshots)
    with paging(out):
        solved = interrupt(source, out, calib=UNEVEN)
    with paging(out):
        quantize(source, out, calib=UNEVEN, on_block=solved)
    assert solved == [0, 1, 2]
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


@pytest.mark.parametrize(("effort", "waiting"), [("fast", 1), ("standard", 2)])
def test_idle_batches_take_no_device_memory(source, out, effort, waiting):
    given, resident = defaultdict(list), []

    def note_inputs(module, inputs):
        if (
            isinstance(module, LlamaDecoderLayer)
            and (out / "saliq-unfinished/journal.json").exists()
            and (effort == "fast" or (out / "saliq-unfinished/survey/found-00000.json").exists())
        ):
            given[module.self_attn.layer_idx].append(inputs[0])

    def count(index, _):
        resident.append(sum(bool(h.untyped_storage().nbytes()) for h in given[index + 1]))

    with paging(out), torch.nn.modules.module.register_module_forward_pre_hook(note_inputs):
        quantize(source, out, effort=effort, on_block=count)
    # One batch waits in the block. If that is for gradients, it has a single forward.
    assert resident == [waiting, waiting, 0]


@pytest.mark.parametrize("host_room", [0, 1 << 20])
def test_a_page_keeps_what_was_written_to_it(tmp_path, host_room):
    pager = Pager(replace(FRUGAL, host_room=host_room), DEVICE, tmp_path)
    with pager.writing("batch", 64):
        values = torch.arange(100.0, device=DEVICE)
        view = values[10:20]
    for added in (1, 2):
        pager.settle("batch", [values])
        assert not values.untyped_storage().nbytes()
        with pager.writing("batch", 64):
            view += 1
        pager.settle("batch", [values])
        with pager.reading():
            assert values.sum() == 4950 + 10 * added
    pager.close()


def test_outputs_in_chunks(tmp_path, out, chunked, monkeypatch):
    # Turns have widths of their own, and test_output_feedback.py has them in chunks.
    monkeypatch.setitem(EFFORTS, "standard", replace(STANDARD, model_gradients=False))
    model = tiny_model()
    source = save_tiny(tmp_path / "source", model=model)
    quantize(source, tmp_path / "whole")
    widths, real = [], rounding.round_with_feedback
    monkeypatch.setattr(
        rounding,
        "round_with_feedback",
        lambda w, *rest: widths.append(w.shape[1]) or real(w, *rest),
    )
    chunked(Chunking(96, 1))
    quantize(source, out)
    assert set(widths) == {64}
    assert divergence(model, out) == pytest.approx(divergence(model, tmp_path / "whole"), rel=0.2)


@pytest.mark.slow
def test_running_out_again_and_again_shrinks_the_chunks(source, out, capsys):
    solved = Stored()
    with inside_the_model(out, "block-00000.json", exhaust_memory, times=3):
        report = quantize(source, out, progress=True, device="cpu", on_block=solved)
    said = re.findall(r"Memory ran out. Going on with batches of (\d+)", capsys.readouterr().err)
    assert (said, solved) == (["2048", "1024", "512"], [0, 1, 2])
    assert len(report["layers"]) == 21


def test_impossible_budget_names_the_smallest_that_works(source, out, monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: Mock(rss=500 << 20))
    with pytest.raises(saliq.ResourceError, match="--max-memory allows") as refusal:
        quantize(source, out, max_memory="100MiB", device="cpu")
    assert not out.exists()
    smallest = int(re.search(r"works is --max-memory (\d+)MiB", str(refusal.value))[1])
    with pytest.raises(saliq.ResourceError):
        quantize(source, out, max_memory=f"{smallest - 40}MiB", device="cpu")
    quantize(source, out, max_memory=f"{smallest}MiB", device="cpu")


def test_prediction_follows_the_budget_and_not_the_tokens(source):
    def predicted(samples, **options):
        return inspect(source, Recipe(samples=samples), False, device="cpu", **options)

    free, more = predicted(1000), predicted(10_000)
    assert more["smallest_budget"]["host"] == pytest.approx(free["smallest_budget"]["host"], 0.05)
    limit = free["smallest_budget"]["host"] + (100 << 20)
    assert predicted(10_000, max_memory=limit)["memory_bytes"] <= limit < free["memory_bytes"]
