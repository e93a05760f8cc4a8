"""Several ranks share one run."""

import json
import signal
import socket
import subprocess
import sys

import pytest
import torch
from runs import ROWS, dequantized, divergence, quantize, tensors_in
from teams import SMALL_BATCHES, in_ranks
from tiny import save_tiny, tiny_model

import saliq
from saliq.core import world
from saliq.quantization import api
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.report import read_report
from saliq.quantization.resume.journal import intact_record

MIXTURE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def report_of(folder):
    return json.loads((folder / "saliq-report.json").read_text())


def alone_in(folder, source, chunking=SMALL_BATCHES, **options):
    """In the ranks' batches, since a product of bfloat16 operands is rounded once a batch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chunking, "fastest", lambda _: chunking)
        quantize(source, folder, **options)
    return folder


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    return alone_in(tmp_path_factory.mktemp("alone"), source)


def assert_alike(folder, alone):
    """Sums in another order may tip a rounding, and later layers follow from that."""
    ours, theirs = report_of(folder), report_of(alone)
    for found, expected in zip(ours["layers"], theirs["layers"], strict=True):
        assert found["name"] == expected["name"]
        assert found["error"] == pytest.approx(expected["error"], rel=0.15)
    assert ours["held_out"]["tokens"] == theirs["held_out"]["tokens"]
    assert ours["held_out"]["kl"] == pytest.approx(theirs["held_out"]["kl"], rel=0.15)
    first = ours["layers"][0]["name"]
    weights = [dequantized(tensors_in(f), first) for f in (folder, alone)]
    assert torch.isclose(*weights, rtol=1e-2).float().mean() > 0.9


@pytest.mark.parametrize(
    ("family", "sizes", "ranks", "options"),
    [
        ("llama", {}, 2, {}),
        ("gpt2", {}, 3, {"effort": "awq"}),
        ("qwen2_moe", MIXTURE | {"shared_expert_intermediate_size": 64}, 3, {"format": "awq"}),
        ("llama", {}, 3, {"samples": 1}),  # Two ranks have nothing to calibrate on.
    ],
)
@pytest.mark.slow
def test_ranks_agree_with_one_process(tmp_path, out, family, sizes, ranks, options):
    model = tiny_model(family, **sizes)
    source = save_tiny(tmp_path / "source", model=model)
    alone_in(tmp_path / "alone", source, **options)
    assert in_ranks(ranks, source, out, **options) == [0] * ranks
    assert report_of(out)["hardware"]["ranks"] == ranks
    assert_alike(out, tmp_path / "alone")
    found, expected = (divergence(model, folder, ROWS) for folder in (out, tmp_path / "alone"))
    assert found == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("victim", "later"), [(0, 2), (2, 1), (1, 4)])
@pytest.mark.slow
def test_killed_rank(source, alone, out, victim, later):
    codes = in_ranks(3, source, out, dies=(victim, 2))
    assert codes == [-signal.SIGKILL if rank == victim else 3 for rank in range(3)]
    assert not (out / "config.json").exists()
    seconds = round(intact_record(next(out.rglob("block-00000.json")))["seconds"], 3)
    if victim:  # The leader has had time to vouch for what every rank wrote.
        snapshot = intact_record(next(out.rglob("streams.json")))
        assert snapshot["blocks"] == 2
        batches = sorted(int(name[12:17]) for name in snapshot["digests"])
        assert len(batches) > 3 and batches == [*range(len(batches))]
    if later == 1:
        quantize(source, out)
    else:
        assert in_ranks(later, source, out) == [0] * later
    assert read_report(out)["block_seconds"][0] == seconds  # It was not solved again.
    assert_alike(out, alone)


def test_small_sums_travel_together(monkeypatch):
    class Twins(world.World):
        size = 2

        def sum(self, tensor):
            sent.append(tensor.numel())
            return tensor.view(-1).mul_(2)

    monkeypatch.setattr(world, "_PARCEL_BYTES", 100)
    sent, count, square, large = [], torch.ones(()), torch.ones(8, 8), torch.ones(30)
    Twins().sum_each([count, square[:4, :4], square[4:, :7], large])
    assert sent == [17, 28, 30]
    assert count == 2 and (large == 2).all()
    assert (square == 2).sum(1).tolist() == [4] * 4 + [7] * 4


@pytest.mark.slow
def test_refusal_and_finished_job(source, finished, out):
    assert in_ranks(2, source, out, group_size=48) == [4, 3]
    assert in_ranks(2, source, finished) == [0, 0]


@pytest.mark.slow
def test_all_devices(source, tmp_path, out, monkeypatch):
    monkeypatch.setattr(api, "_devices", lambda *_: [api.resolve_device(None)] * 2)
    assert quantize(source, out, device="all")["hardware"]["ranks"] == 2
    halves = Chunking.fastest(torch.device("cpu")).shared(8 * 48, 48, 2)
    assert_alike(out, alone_in(tmp_path / "alone", source, halves))


def test_distributed_without_a_launcher(source, out):
    with pytest.raises(saliq.SettingsError, match="torchrun"):
        quantize(source, out, distributed=True)


@pytest.mark.slow
def test_torchrun(source, out):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = ["quantize", source, out, "--samples=4", "--seq-len=64", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "saliq", *job],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hardware"]["ranks"] == 2
    assert done.stderr.count("block 3/3") == 1
