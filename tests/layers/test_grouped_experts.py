"""Packed experts through the grouped product, which GPUs use."""

import copy

import pytest
import torch
from runtime.checkpoints import IDS, assert_same_output
from runtime.test_experts import save_packed_experts

import saliq
from saliq.layers import experts as packed_experts
from saliq.runtime import stored


@pytest.fixture(autouse=True)
def grouped_everywhere(monkeypatch):
    """Lets a CPU stand in for a GPU."""
    monkeypatch.setattr(packed_experts, "GROUPED_DEVICES", ("cpu", "cuda"))


def storages(module):
    return {buffer.untyped_storage().data_ptr() for buffer in module.buffers()}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_stacks_are_the_only_copy_and_change_no_result(tmp_path, family):
    reference = save_packed_experts(tmp_path, family)
    model = saliq.load(tmp_path, torch.float32, "cpu")
    experts = model.model.layers[0].mlp.experts
    with torch.inference_mode():
        assert_same_output(model, reference)
    # Gate and up share theirs.
    linear = next(one for one in experts.modules() if isinstance(one, torch.nn.Linear))
    assert len(storages(experts)) == 2 * len(linear.packed.tensors)
    assert_same_output(copy.deepcopy(model), reference)
    for each in (model, reference):
        each(IDS, labels=IDS).loss.backward()
    gradients = (each.model.embed_tokens.weight.grad for each in (model, reference))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_experts_that_are_packed_together_keep_their_own_weights(tmp_path, monkeypatch, at_once):
    save_packed_experts(tmp_path, "mixtral")
    monkeypatch.setattr(stored, "GROUPED_DEVICES", ())
    expected = saliq.load(tmp_path, torch.float32, "cpu").state_dict()
    monkeypatch.setattr(stored, "GROUPED_DEVICES", ("cpu",))
    monkeypatch.setattr(stored, "_BATCH_WEIGHTS", at_once * 64 * 128)
    model = saliq.load(tmp_path, torch.float32, "cpu")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    batches = -(-8 // at_once) + -(-4 // at_once)
    assert len(storages(model.model.layers[0].mlp.experts)) == 3 * batches


@pytest.mark.parametrize("change", ["loaded", "unpacked", "no-expert"])
def test_the_stacks_follow_the_linears(tmp_path, monkeypatch, change):
    save_packed_experts(tmp_path, "gpt_oss")
    experts = saliq.load(tmp_path, torch.float32, "cpu").model.layers[0].mlp.experts
    experts.down_proj_bias.data.normal_()
    x, choices, shares = torch.randn(2, 64), torch.tensor([[0, 1], [3, 1]]), torch.rand(2, 2)
    before, linear = experts(x, choices, shares), experts.get_submodule("1.down_proj")
    if change == "loaded":
        linear.load_state_dict(experts.get_submodule("2.down_proj").state_dict())
    elif change == "unpacked":
        linear.weight = torch.nn.Parameter(torch.randn(linear.weight.shape))
    else:
        choices[1, 0] = 4
    after = experts(x, choices, shares)
    monkeypatch.undo()  # A CPU takes the experts one by one.
    torch.testing.assert_close(after, experts(x, choices, shares))
    assert not torch.allclose(after, before)


@pytest.mark.gpu
def test_a_graph_follows_new_routes(tmp_path):
    reference = save_packed_experts(tmp_path, "mixtral").model.layers[0].mlp.experts.cuda()
    experts = saliq.load(tmp_path, torch.float16, "cuda").model.layers[0].mlp.experts
    x, shares = torch.randn(3, 64).half().cuda(), torch.rand(3, 2).cuda()
    choices, graph = torch.tensor([[0, 1]] * 3).cuda(), torch.cuda.CUDAGraph()
    experts(x, choices, shares)
    with torch.cuda.graph(graph):
        result = experts(x, choices, shares)
    choices.copy_(torch.tensor([[3, 1], [2, 0], [1, 3]]))
    graph.replay()
    expected = reference(x.float(), choices, shares)
    assert (result - expected).norm() < 0.003 * expected.norm()
