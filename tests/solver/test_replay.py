import pytest
import torch

from saliq.core.capture import capturing_stream
from saliq.schemes.integer import IntegerScheme
from saliq.solver import replay, rounding
from saliq.solver.hessian import Hessian
from saliq.solver.statistics import Accumulator

pytestmark = pytest.mark.gpu


@pytest.fixture
def rounded():
    torch.manual_seed(0)
    accumulator = Accumulator(torch.zeros(256, 8, device="cuda"), torch.float32)
    accumulator.add(torch.randn(600, 256, device="cuda").cumsum(1), None, None)
    hessian = Hessian(accumulator.finish())

    def function(weight):
        function.calls += 1
        return rounding.round_with_feedback(weight, hessian, IntegerScheme(4, 128))

    function.calls = 0
    return function


def in_turns(rounded, weights):
    with replay.repeated(rounded, weights[0], 48, kind=rounded) as again:
        parts = [again(weight) for weight in weights]
    return [part.dequantize() for part in parts]


def launched(rounded, weights):
    padded = [torch.nn.functional.pad(weight, (0, 48 - weight.shape[1])) for weight in weights]
    return [rounded(p).dequantize()[: w.shape[1]] for p, w in zip(padded, weights, strict=True)]


def random_weights():
    return [torch.randn(256, outputs, device="cuda") for outputs in (40, 48, 33, 48, 1)]


def test_a_replay_gives_the_bits_of_a_launch(rounded):
    replayed = in_turns(rounded, weights := random_weights())
    assert rounded.calls == 2
    torch.testing.assert_close(replayed, launched(rounded, weights), rtol=0, atol=0)


def test_what_has_been_launched_before_is_captured_at_once(rounded):
    first = in_turns(rounded, weights := random_weights())
    torch.testing.assert_close(in_turns(rounded, weights), first, rtol=0, atol=0)
    assert rounded.calls == 3


def test_a_capture_without_room_gives_way_to_launches(rounded):
    def cramped(weight):
        result = rounded(weight)
        if torch.cuda.is_current_stream_capturing():
            torch.empty(1 << 40, device="cuda")
        return result

    found = in_turns(cramped, weights := random_weights())
    assert rounded.calls == len(weights) + 1
    torch.testing.assert_close(found, launched(rounded, weights), rtol=0, atol=0)


def test_no_other_thread_is_handed_the_capturing_stream():
    device = torch.device("cuda", 0)
    assert capturing_stream(device, 0) not in [torch.cuda.Stream(device) for _ in range(100)]


def test_a_graphs_memory_is_given_back(rounded):
    weights, reserved = random_weights(), []
    for _ in range(4):
        in_turns(rounded, weights)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
