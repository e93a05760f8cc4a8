"""Forming a job, of torchrun's ranks or of new ones, and following its leader."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from saliq.core.errors import OutputError, SaliqError, SettingsError, TeamError
from saliq.core.watch import Watch
from saliq.core.world import DistributedWorld, World, noticing_loss
from saliq.quantization.blocks.passes import Worker
from saliq.quantization.distributed.rendezvous import store_of_attempt
from saliq.quantization.memory import disk
from saliq.quantization.memory.budget import ranks_on_device
from saliq.quantization.opening import files_read, to_watch
from saliq.quantization.progress import Progress
from saliq.quantization.run import Run

# A dead rank is noticed at once. Live ones may wait long, as the leader reads the whole source.
_PATIENCE = timedelta(hours=12)
_GPU_PATIENCE = timedelta(minutes=5)
_SECONDS_TO_LEAVE = 10
_READY = "ready"
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def local_device() -> torch.device:
    """Of this rank, under torchrun."""
    if not (count := torch.cuda.device_count()):
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)


def _gpu_group(hosts: World, device: torch.device) -> Any:
    """NCCL needs a GPU for each rank. Ranks that share one go through gloo."""
    is_gpu = device.type == "cuda"
    if len(set(hosts.gather(is_gpu))) > 1:
        raise SettingsError("Either every rank must compute on a GPU, or none.")
    is_alone = ranks_on_device(hosts, device) == 1
    if not all(hosts.gather(is_gpu and is_alone and dist.is_nccl_available())):
        return None
    return dist.new_group(backend="nccl", timeout=_GPU_PATIENCE)


@contextlib.contextmanager
def _world(device: torch.device, **meeting: Any) -> Iterator[World]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        with noticing_loss():
            if dist.is_initialized():
                hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
            else:
                dist.init_process_group("gloo", timeout=_PATIENCE, **meeting)
                hosts = None
        stack.callback(dist.destroy_process_group, hosts)
        yield DistributedWorld(hosts, _gpu_group(DistributedWorld(hosts), device))


def joined(device: torch.device) -> contextlib.AbstractContextManager[World]:
    """All the processes of torchrun, or of the default process group if there is one."""
    missing = [name for name in _LAUNCHER_VARIABLES if name not in os.environ]
    if missing and not dist.is_initialized():
        raise SettingsError(f"A distributed run needs torchrun, but {missing[0]} is not set.")
    if dist.is_initialized():
        return _world(device)
    with noticing_loss():
        shared, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        store = store_of_attempt(shared, rank, size, _PATIENCE)
    return _world(device, store=store, rank=rank, world_size=size)


@contextlib.contextmanager
def _with_variables(values: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _loopback() -> dict[str, str]:
    """Ranks on one machine need listen nowhere else."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    return {f"{backend}_SOCKET_IFNAME": name for backend in ("GLOO", "NCCL") for name in names}


def _reap(follower: "subprocess.Popen[str]") -> None:
    try:
        follower.communicate(timeout=_SECONDS_TO_LEAVE)
    except subprocess.TimeoutExpired:
        follower.kill()
        follower.communicate()


@contextlib.contextmanager
def launched(devices: Sequence[torch.device]) -> Iterator[World]:
    """This process leads on the first device, and starts a follower for each of the others."""
    if dist.is_initialized():
        raise SettingsError("This process has ranks already. Pass distributed=True on all of them.")
    with contextlib.ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting").as_uri()
        stack.enter_context(_with_variables(_loopback()))
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
        followers = []
        for rank, device in enumerate(devices[1:], 1):
            arguments = [meeting, str(rank), str(len(devices)), str(device)]
            followers.append(
                subprocess.Popen(
                    [sys.executable, "-m", __name__, *arguments],
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | threads,
                )
            )
            stack.callback(_reap, followers[-1])
        for device, follower in zip(devices[1:], followers, strict=True):
            if f"{_READY}\n" not in (follower.stdout or ()):
                raise TeamError(f"The process for {device} did not start.")
        world = _world(devices[0], init_method=meeting, rank=0, world_size=len(devices))
        yield stack.enter_context(world)


def follow(world: World, device: torch.device) -> dict[str, Any]:
    """Do as the leader says. Returns its report."""
    open_source: Any = world.broadcast(None)
    try:
        opened = open_source()
    except SaliqError as error:
        opened = error  # If the leader meets the same, it alone says so.
    run: Run | dict[str, Any] = world.broadcast({})
    if not isinstance(run, Run):
        return run  # The job was done already.
    if isinstance(opened, SaliqError):
        raise opened
    if not run.work.is_dir():
        raise OutputError(f"Rank {world.rank} cannot see {run.work}. All ranks must share it.")
    run.device, run.world, run.progress = device, world, Progress(device, enabled=False)
    oversized = run.scan.oversized
    run.source, run.plan = open_source(oversized=oversized) if oversized else opened
    # Another machine may have a copy of its own.
    run.watch = Watch().narrowed(to_watch(files_read(run.source), run.work))
    with disk.explaining_exhaustion(run.work):
        Worker(run).solve()
    return world.broadcast({})


def _follow_launcher(meeting: str, rank: str, size: str, name: str) -> None:
    device = torch.device(name)
    torch.empty(1, device=device)
    print(_READY, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads that pipe from here on.
    try:
        with _world(device, init_method=meeting, rank=int(rank), world_size=int(size)) as world:
            follow(world, device)
    except (TeamError, KeyboardInterrupt):
        sys.exit(1)  # The leader says what happened.
    except SaliqError as error:
        sys.exit(f"Error on {device}: {error}")


if __name__ == "__main__":
    _follow_launcher(*sys.argv[1:])
