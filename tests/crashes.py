"""Ways to watch a run, and to stop it. One that dies has a real process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from runs import quantize

import saliq
from saliq.structure import fake_weights

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["crashes", "saliq.quantization.api", "transformers.models.llama.modeling_llama"]
)


def press_ctrl_c():
    raise KeyboardInterrupt


def exhaust_memory(*_):
    torch.empty(1 << 58, dtype=torch.uint8)


class Stored(list):
    """An `on_block` that lists the blocks, and calls `then` once, `after` so many of them."""

    def __init__(self, after=None, then=press_ctrl_c):
        self.after, self.then = after, then

    def __call__(self, index, _count):
        self.append(index)
        if len(self) == self.after:
            self.then()


def once_written(name, then):
    """A context, for the moments and the callers that have no `on_block`."""
    usual = os.replace

    def replace(old, new):
        usual(old, new)
        if Path(new).match(name):
            then()

    return mock.patch.object(os, "replace", replace)


@contextlib.contextmanager
def ctrl_c_once_written(name):
    with once_written(name, press_ctrl_c), pytest.raises(KeyboardInterrupt):
        yield


def inside_the_model(out, name, fail, times=1):
    """A context: `fail` is called as a module begins, once the run in `out` has written `name`."""
    left, is_trial = [fail] * times, True

    def hook(module, inputs):
        nonlocal is_trial  # Opening a model runs it too.
        if isinstance(module, torch.nn.Embedding) and inputs:
            is_trial = is_trial and inputs[0].shape == (1, fake_weights.TOKENS)
        if left and not is_trial and (out / "saliq-unfinished" / name).exists():
            left.pop()()

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


def paging(out):
    """A context in which memory runs out at once, so that the run keeps its streams on the disk."""
    return inside_the_model(out, "journal.json", exhaust_memory)


def in_child(function, *arguments):
    """The exit code."""
    child = FORKS.Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def killed_at(step, source, out, options):
    """`kill -9`, just before the run renames or removes a file in `out` for the `step`th time."""
    steps = itertools.count()

    def watch(event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.rmdir")
        is_ours = is_change and str(out) in str(arguments[0]) and os.path.lexists(arguments[0])
        if is_ours and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    quantize(source, out, **options)


def out_of_room(limit, source, out):
    """The system refuses to write any file past `limit` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        quantize(source, out, device="cpu")
    except saliq.ResourceError as error:
        sys.exit(28 if "disk is full" in str(error) else 1)
