"""Several ranks on the loopback interface, each in a real process of its own."""

import os
import signal
import sys
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from crashes import FORKS, Stored, inside_the_model
from runs import quantize

import saliq
from saliq.core import world
from saliq.quantization.memory import fitting
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.resume.snapshots import CatchUp

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = timedelta(seconds=60)
SMALL_BATCHES = Chunking(96, 1 << 29)
FRUGAL = {
    "waits_in_block": False,
    "overlaps_io": False,
    "keeps_routed": False,
    "solver_bytes": 1 << 16,
}


def die_in_block(out, index):
    inside_the_model(
        out, f"block-{index - 1:05d}.json", lambda: os.kill(os.getpid(), signal.SIGKILL)
    )


def _rank(rank, size, meeting, source, out, options, dies, tight):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=size)
    Chunking.fastest = lambda _: SMALL_BATCHES
    CatchUp.snapshot_is_due = lambda *_: True
    if rank == tight:  # No budget can tell a tiny model's ways of running apart.
        fit = fitting.fit
        fitting.fit = lambda *given: replace(fit(*given), **FRUGAL)
    if dies:
        options = options | {"on_block": Stored()}  # The leader then stores before it goes on.
        if rank == dies[0]:
            die_in_block(out, dies[1])
    try:
        assert quantize(source, out, distributed=True, **options)["layers"]
    except saliq.SaliqError as error:
        sys.exit(3 if isinstance(error, saliq.TeamError) else 4)


def sum_on_two_routes(rank, meeting):
    """A second gloo group stands for NCCL."""

    class OnGpu(torch.Tensor):
        is_cuda = True

        def cpu(self):
            return self.clone()

    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2, timeout=PATIENCE)
    gpus, routes, usual = dist.new_group(timeout=PATIENCE), [], dist.all_reduce
    world._STAGED_BYTES = 20

    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None):
        routes.append(group is gpus)
        return usual(tensor, op, group)

    dist.all_reduce = all_reduce
    for on_gpu in [(True, False), (False, True), (False, False), (True, True)]:
        values = torch.arange(12.0).view(3, 4)
        own = values.T.contiguous().T if rank else values.clone()
        world.DistributedWorld(None, gpus).sum(own.as_subclass(OnGpu) if on_gpu[rank] else own)
        assert torch.equal(own, 2 * values)
        assert any(routes) == all(on_gpu)
    dist.destroy_process_group()


def in_ranks(size, source, out, dies=None, tight=None, **options):
    """Their exit codes; `None` for one that hangs. `dies` is a rank, and the block it dies at.

    The rank `tight` has the least memory that works.
    """
    meeting = out.with_name(f"meeting-{os.urandom(4).hex()}")
    given = size, meeting, source, out, options, dies, tight
    ranks = [FORKS.Process(target=_rank, args=(rank, *given)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    return codes
