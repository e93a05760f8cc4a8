"""`--format mlx`, against the layout as MLX defines it."""

import pytest
import torch
from crashes import Stored
from runs import ROWS, config_of, divergence, quantize, tensors_in, weight_bytes
from runtime.checkpoints import assert_same_output, save_packed
from tiny import save_tiny, tiny_model

import saliq

MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 3}


def expanded(stored, layer):
    words = stored[f"{layer}.weight"].view(torch.int32)
    codes = ((words[..., None] >> 4 * torch.arange(8)) & 15).flatten(-2).unflatten(-1, (-1, 32))
    steps, minima = (stored[f"{layer}.{part}"][..., None].float() for part in ("scales", "biases"))
    return (codes * steps + minima).flatten(-2)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    source = save_tiny(folder / "source", "mixtral", dtype=torch.bfloat16, **MIXTURE)
    return source, folder / "out", quantize(source, folder / "out", format="mlx")


def test_experts_are_stacked_and_load_as_they_are_stored(mixture):
    _, out, _ = mixture
    stored, config = tensors_in(out), config_of(out)
    assert config["quantization"] == {"group_size": 32, "bits": 4, "mode": "affine"}
    assert {t.dtype for t in stored.values()} == {torch.uint32, torch.bfloat16}
    stack = expanded(stored, "model.layers.1.block_sparse_moe.switch_mlp.up_proj")
    experts = saliq.load(out, torch.float32, "cpu").model.layers[1].mlp.experts
    torch.testing.assert_close(experts.get_submodule("2.w3").weight.clone(), stack[2])


def test_resuming_changes_no_bit(mixture, tmp_path):
    source, whole, report = mixture
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path, format="mlx", on_block=Stored(after=1))
    assert quantize(source, tmp_path, format="mlx")["held_out"] == report["held_out"]
    assert weight_bytes(tmp_path) == weight_bytes(whole)


def test_free_minima_beat_whole_zero_points(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen2")
    for format in ("mlx", "awq"):
        quantize(source, tmp_path / format, format=format)
    mlx, awq = (divergence(tiny_model("qwen2"), tmp_path / name, ROWS) for name in ("mlx", "awq"))
    assert mlx < awq


def test_converting_to_it_and_from_it(tmp_path):
    dense = save_packed(tmp_path / "awq")
    summary = saliq.convert(tmp_path / "awq", tmp_path / "mlx", "mlx")
    assert "minima are rounded" in summary["losses"][0] and not summary["warnings"]
    model = saliq.load(tmp_path / "mlx", torch.float32)
    assert_same_output(model, dense, tolerance=0.02)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tensors_in(tmp_path / "saved"), tensors_in(tmp_path / "mlx"))
    assert config_of(tmp_path / "saved")["rope_theta"] == config_of(tmp_path / "mlx")["rope_theta"]
    saliq.convert(tmp_path / "mlx", tmp_path / "dense", "dense")
    assert "quantization" not in config_of(tmp_path / "dense")
    with pytest.raises(saliq.SettingsError, match="awq cannot hold affine4"):
        saliq.convert(tmp_path / "mlx", tmp_path / "back", "awq")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "not for gpt2"),
        ("llama", {"group_size": 16}, "not 32, 64 or 128"),
        ("llama", {"symmetric": True}, "Leave --symmetric out"),
        ("llama", {"scheme": "mxfp4"}, "mlx cannot hold mxfp4"),
    ],
)
def test_refusals(tmp_path, family, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        quantize(save_tiny(tmp_path / "source", family), tmp_path / "out", format="mlx", **options)
