"""Ranks that differ in their memory, their devices, or the attempt that they belong to."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from crashes import FORKS
from runs import ROWS, divergence
from teams import LOOPBACK, PATIENCE, in_ranks, sum_on_two_routes
from tiny import save_tiny, tiny_model

import saliq
from saliq.core.world import World
from saliq.quantization.distributed.rendezvous import store_of_attempt
from saliq.quantization.memory import budget

KILLED_ONCE = """
import os, pathlib, sys
import saliq, teams

if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", "1"):
    teams.die_in_block(pathlib.Path(sys.argv[2]), 2)
rows = [list(range(start, start + 48)) for start in range(1, 11)]
options = {"calib": rows, "samples": 8, "seq_len": 48, "group_size": 32}
saliq.quantize(*sys.argv[1:], **options, distributed=True, on_block=print)
"""


class Others(World):
    """One rank, and what the others say when it gathers."""

    def __init__(self, *answers):
        self.answers = answers

    def gather(self, value):
        return [value, *self.answers]


def test_only_shared_pools_are_divided(monkeypatch):
    monkeypatch.setattr(budget, "free_by_pool", lambda: {"a": 900, "a/job": 400, "a/task": 150})
    assert budget.host_share(Others(["a", "a/job", "a/other"], ["b", "b/job"])) == 150
    assert budget.host_share(Others(["a", "a/job", "a/task"])) == 75
    assert budget.host_share(Others(*[["a", "a/job"]] * 3)) == 100
    assert budget.host_share(Others(*[["a"]] * 8)) == 100


def test_gpus_are_told_apart_by_uuid(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="x"))
    here, device = budget.machine_id(), torch.device("cuda:0")
    assert budget.ranks_on_device(Others((here, "y"), ("elsewhere", "x")), device) == 1
    assert budget.ranks_on_device(Others((here, "y"), (here, "x")), device) == 2


@pytest.mark.parametrize("tight", [0, 1])
@pytest.mark.slow
def test_a_mixture_on_ranks_of_unequal_memory(tmp_path, out, tight):
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    source = save_tiny(tmp_path / "source", model=model)
    assert in_ranks(2, source, tmp_path / "equal") == [0, 0]
    assert in_ranks(2, source, out, tight=tight) == [0, 0]
    found, expected = (divergence(model, folder, ROWS) for folder in (out, tmp_path / "equal"))
    assert found == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_a_sum_takes_one_route_wherever_each_rank_holds_it(tmp_path):
    meeting = (tmp_path / "meeting").as_uri()
    ranks = [FORKS.Process(target=sum_on_two_routes, args=(rank, meeting)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_each_attempt_meets_in_an_empty_store():
    shared = dist.HashStore()
    for attempt in "ab":
        with ThreadPoolExecutor(3) as pool:
            stores = list(pool.map(lambda r: store_of_attempt(shared, r, 3, PATIENCE), range(3)))
        assert not stores[0].check(["address"])
        stores[2].set("address", attempt)
        assert [store.get("address").decode() for store in stores] == [attempt] * 3
    with pytest.raises(saliq.TeamError, match="Rank 1 did not join"):
        store_of_attempt(shared, 0, 3, timedelta(0))


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job(source, tmp_path, out):
    (tmp_path / "job.py").write_text(KILLED_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    job = [f"--master-port={port}", tmp_path / "job.py", source, out]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *job],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[2])},
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming after block" in done.stderr
    assert json.loads((out / "saliq-report.json").read_text())["hardware"]["ranks"] == 2
