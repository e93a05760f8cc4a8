"""A graph follows new inputs, or is known not to."""

import ctypes

import pytest
import torch

from saliq import kernels
from saliq.kernels.cpu.graph import CpuGraph, DivergedError

from .reference import random_weight


def test_a_replay_follows_its_input_and_the_bias():
    packed = kernels.prepare(random_weight(64, 64, 32), torch.device("cpu"))
    x, bias = torch.randn(2, 64).half(), torch.randn(64).half()

    def work():
        values, places = kernels.linear(x, packed, bias).sort()
        values[:, :3] = x[:, 5:8]
        return kernels.linear(values.mul_(2).T.contiguous().T + places, packed)[1]

    graph = CpuGraph(work)
    assert graph.is_faithful()
    x.normal_(), bias.normal_()
    assert torch.equal(graph.replay(), work())


def unseen_copy(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + 1 if x[0] > 0 else x - 1,
        lambda x: x * x.tolist()[0],
        lambda x: x[x.argmax()] + 1,
        lambda x: x[: x.argmax() + 1] + 1,
        lambda x: x.new_empty(1 << 25)[:4].copy_(x),
        unseen_copy,
    ],
)
def test_work_that_cannot_be_replayed_is_found_out(work):
    x = torch.randn(4)
    assert not CpuGraph(lambda: work(x)).is_faithful()


def test_a_shape_that_follows_the_values_stops_a_replay():
    x = torch.tensor([1.0, 2, -1])
    graph = CpuGraph(lambda: x[x > 0].sum())
    x[0] = -1
    with pytest.raises(DivergedError):
        graph.replay()
