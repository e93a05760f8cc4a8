"""A token with a massive residual stream does not decide how a linear is solved."""

import pytest
import torch
from runs import quantize
from tiny import save_tiny, tiny_model

import saliq
from saliq.quantization.blocks.streams import Batch
from saliq.solver import loud_tokens
from saliq.solver.statistics import Accumulator

NAN = torch.nan


def test_each_row_has_its_own_limit():
    sizes = torch.tensor([[800, 1, 1, 1.5, 1], [40, 10, 10, NAN, NAN], [5, 0, 0, 0, 0]])
    expected = torch.ones(3, 5)
    expected[:2, 0] = torch.tensor([2 / 800, 2 / 4])
    torch.testing.assert_close(loud_tokens.weights(sizes), expected)


def test_the_stream_counts_as_it_is_after_the_linear():
    """One token becomes massive here, one stays so, and one ceases to be."""
    mask = torch.arange(20) < torch.tensor([[20], [9]])
    batch = Batch(lambda: None, mask, None, paired=True)
    stream, added = torch.randn(2, 2, 20, 256)
    stream[1, 9:] = 1e6
    added[0, 0, 7] = stream[0, 3, 7] = stream[1, 0, 7] = 1e4
    added[1, 0, 7] = -1e4
    batch.sketch = loud_tokens.sketch(stream)
    weights = batch.token_weights(loud_tokens.sketch(batch.tokens(added)))
    assert weights.shape == (29, 1)
    assert (weights[:, 0] < 1).nonzero()[:, 0].tolist() == [0, 3]
    assert weights[[0, 3], 0].tolist() == pytest.approx([2 * 512**0.5 / 1e4] * 2, rel=0.3)


def test_weights_reach_the_moments_and_the_drift_but_not_the_reported_sizes():
    weight, weights = torch.randn(8, 4), torch.rand(30, 1)
    given = torch.randn(30, 8), torch.randn(30, 8), torch.randn(30, 4)
    found, expected = (
        Accumulator(weight, torch.float32, with_drift=True, joins_stream=True) for _ in range(2)
    )
    for _ in range(2):
        found.add(*given, weights)
        expected.add(*(part * weights for part in given))
    found, expected = found.finish(), expected.finish()
    torch.testing.assert_close((found.moments, found.drift), (expected.moments, expected.drift))
    torch.testing.assert_close(found.input_rms, given[0].square().mean(0).sqrt())


def dense():
    model = tiny_model(num_hidden_layers=3)
    mlp = model.model.layers[0].mlp
    return model, [mlp.gate_proj.weight.data, mlp.up_proj.weight.data]


def mixture():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny_model("qwen3_moe", num_hidden_layers=3, **sizes)
    return model, model.model.layers[0].mlp.experts.gate_up_proj.data.view(8, 32, -1)


@pytest.mark.parametrize("build", [dense, mixture])
def test_a_massive_token_costs_the_others_less(tmp_path, monkeypatch, build):
    model, gates_and_ups = build()
    embeddings = model.get_input_embeddings().weight.data
    # Only the first token has the last channel, which the first block blows up.
    embeddings[:, -1], embeddings[5, -1] = 0, 50
    for weight in gates_and_ups:
        weight[0] = 0
        weight[0, -1] = 20
    rows = torch.randint(8, 200, (20, 128))
    rows[:, 0] = 5
    source, errors = save_tiny(tmp_path / "source", model=model), []
    for limit in (loud_tokens._LOUD, torch.inf):
        monkeypatch.setattr(loud_tokens, "_LOUD", limit)
        out = tmp_path / str(limit)
        quantize(source, out, effort="fast", scheme="mxfp4", calib=rows[:16].tolist(), seq_len=128)
        with torch.no_grad():
            found = saliq.load(out, "float32", "cpu")(rows[16:]).logits
            errors.append((found - model(rows[16:]).logits).square().mean())
    assert errors[0] < 0.4 * errors[1], errors
