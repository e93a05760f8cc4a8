"""A mixture that does not fit its GPU."""

import pytest
import torch
from runs import quantize
from tiny import save_tiny

import saliq
from saliq.core.errors import ResourceError
from saliq.engine.runners.fused import fast_path
from saliq.runtime.host_experts import experts_for_host

GIB = 1 << 30
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.fixture
def mixture(tmp_path):
    source = save_tiny(tmp_path / "float", "qwen3_moe", hidden_size=256, **EXPERTS)
    quantize(source, tmp_path / "out", effort="rtn")
    return tmp_path / "out"


def pretend_free(monkeypatch, size):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (size, size))
    for name in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)


def test_as_few_blocks_move_as_leave_room(mixture, monkeypatch):
    model, gpu = saliq.load(mixture, device="cpu"), torch.device("cuda", 0)
    layers = [name for name, _ in model.named_modules() if ".experts." in name and "_proj" in name]
    sizes = dict.fromkeys(layers, GIB // 48)  # Half a gibibyte for each block.
    for free, blocks in (2 * GIB, []), (GIB, [0]), (GIB // 2, [0, 1]):
        pretend_free(monkeypatch, free)
        expected = [f"model.layers.{block}.mlp.experts" for block in blocks]
        assert experts_for_host(model, sizes, gpu) == expected
    with pytest.raises(ResourceError, match="of the host's memory"):
        experts_for_host(model, dict.fromkeys(layers, 1024 * GIB), gpu)


@pytest.mark.gpu
def test_the_gpu_reads_them_from_the_host(mixture, monkeypatch, caplog):
    ids, allocated, results = (
        torch.arange(9, 40, device="cuda")[None],
        torch.cuda.memory_allocated,
        [],
    )
    for is_full in False, True:
        if is_full:
            pretend_free(monkeypatch, 1)
        before = allocated()
        model = saliq.load(mixture, "bfloat16", "cuda")
        size = allocated() - before
        assert fast_path(model).has_graphs and fast_path(model).fused["FusedExperts"] == 2
        results.append((size, model.generate(ids, max_new_tokens=9).tolist(), model))
    assert results[1][0] < results[0][0] - 2 * 8 * 3 * 256 * 256 // 2
    assert results[0][1] == results[1][1]
    assert caplog.text.count("stay in the host's memory") == 1
