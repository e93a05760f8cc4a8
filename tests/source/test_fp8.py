"""Sources stored as FP8."""

import itertools
import shutil

import pytest
import torch
from runs import config_of, edit_tensors, quantize, tensors_in, weight_bytes
from shipping import any_tiny, update_json
from tiny import save_tiny

from saliq.core.errors import ModelError
from saliq.source import fp8
from saliq.source.model import Source

E4M3 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj"
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
WHOLE = 1 << 20


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def encode(weight, block, dtype=E4M3, as_powers=False):
    """FP8 values, their scales, and what they stand for: one block at a time, on purpose."""
    if weight.ndim == 3:
        parts = zip(*(encode(matrix, block, dtype, as_powers) for matrix in weight), strict=True)
        return [torch.stack(part) for part in parts]
    rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
    values, decoded = torch.empty(weight.shape, dtype=dtype), torch.empty_like(weight)
    scales = torch.empty(len(rows), len(columns))
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        place = slice(row, row + block[0]), slice(column, column + block[1])
        scale = weight[place].float().abs().max() / 200
        scales[i, j] = scale.log2().ceil().exp2() if as_powers else scale
        values[place] = (weight[place].float() / scales[i, j]).to(dtype)
        decoded[place] = values[place].float() * scales[i, j]
    return values, scales, decoded


def ship(source, entry=BLOCKS, block=(128, 128), suffix="_scale_inv", store=None, **encoding):
    """Makes `source` the decoded copy of an FP8 model, and returns that model's folder."""
    shipped, decoded = {}, {}
    for key, tensor in tensors_in(source).items():
        if ".layers." in key and tensor.ndim > 1 and not key.endswith(("gate.weight", "bias")):
            shipped[key], scales, decoded[key] = encode(tensor, block, **encoding)
            shipped[key + suffix] = store(scales) if store else scales
    folder = shutil.copytree(source, source.with_name("fp8"))
    edit_tensors(source, lambda tensors: tensors.update(decoded))
    edit_tensors(folder, lambda tensors: tensors.update(shipped))
    update_json(folder / "config.json", quantization_config=entry)
    return folder


def assert_reads_as(folder, decoded):
    source, expected = Source(folder, False), tensors_in(decoded)
    read = source.checkpoint.read(source.checkpoint.tensors)
    torch.testing.assert_close(read, expected, rtol=0, atol=0)
    assert {k: (t.shape, t.dtype) for k, t in source.checkpoint.tensors.items()} == {
        key: (tensor.shape, tensor.dtype) for key, tensor in expected.items()
    }
    assert not fp8.quantization_entry(source.stored_config)


@pytest.fixture
def decoded(tmp_path):
    """192 is a block and a half, and also two equal halves."""
    return save_tiny(tmp_path / "decoded", intermediate_size=192, dtype=torch.bfloat16)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_result_is_that_of_the_decoded_copy(tmp_path, family):
    model = any_tiny(family, dtype=torch.bfloat16, intermediate_size=192, moe_intermediate_size=160)
    decoded = save_tiny(tmp_path / "decoded", model=model)
    shipped = ship(decoded)
    (shipped / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    outs = [tmp_path / "from-decoded", tmp_path / "from-fp8"]
    for source, out in zip((decoded, shipped), outs, strict=True):
        quantize(source, out)
    assert weight_bytes(outs[0]) == weight_bytes(outs[1])
    assert config_of(outs[0]) == config_of(outs[1])
    assert {path.name for path in outs[0].iterdir()} == {path.name for path in outs[1].iterdir()}


SCALED = {"suffix": "_scale"}
FORMS = {
    "default block": {"entry": {"quant_method": "fp8"}},
    "oblong blocks": {"entry": BLOCKS | {"weight_block_size": [48, 40]}, "block": (48, 40)},
    "e5m2": {"dtype": torch.float8_e5m2},
    "fnuz": {"dtype": torch.float8_e4m3fnuz},
    "e8m0 scales": {"as_powers": True, "store": lambda s: s.to(torch.float8_e8m0fnu)},
    "exponent bytes": {"as_powers": True, "store": lambda s: (s.log2() + 127).to(torch.uint8)},
    "per tensor": SCALED | {"block": (WHOLE, WHOLE), "store": torch.squeeze},
    "per tensor, no entry": SCALED | {"entry": None, "block": (WHOLE, WHOLE)},
    "per channel": SCALED | {"entry": {"quant_method": "fbgemm_fp8"}, "block": (1, WHOLE)},
    "per channel, flat": SCALED
    | {"entry": compressed(), "block": (1, WHOLE), "store": torch.flatten},
    "compressed blocks": SCALED
    | {"entry": compressed(block_structure=[32, 128]), "block": (32, 128)},
    "compressed groups": SCALED | {"entry": compressed(group_size=32), "block": (1, 32)},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_scale(decoded, form):
    assert_reads_as(ship(decoded, **FORMS[form]), decoded)


@pytest.mark.parametrize(
    "form",
    [one if one == "oblong blocks" else pytest.param(one, marks=pytest.mark.slow) for one in FORMS],
)
def test_a_large_tensor_is_decoded_in_parts(tmp_path, form):
    """A million values are decoded at a time, so parts start in the middle of blocks."""
    sizes = {"intermediate_size": 16_512, "num_hidden_layers": 1}
    decoded = save_tiny(tmp_path / "decoded", dtype=torch.bfloat16, **sizes)
    assert_reads_as(ship(decoded, **FORMS[form]), decoded)


@pytest.mark.parametrize("form", ["default block", "per tensor"])
def test_fused_experts(tmp_path, form):
    decoded = tmp_path / "decoded"
    any_tiny("qwen3_moe").save_pretrained(decoded, save_original_format=False)
    assert tensors_in(decoded)["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 192, 64)
    assert_reads_as(ship(decoded, **FORMS[form]), decoded)


def test_scales_of_activations_and_the_cache_are_dropped(decoded):
    folder = ship(decoded)
    keys = [f"{UP}.input_scale", f"{UP}.activation_scale", "model.layers.0.self_attn.k_scale"]
    edit_tensors(folder, lambda tensors: tensors.update({key: torch.ones(()) for key in keys}))
    assert_reads_as(folder, decoded)


def test_a_decoded_copy_that_kept_the_entry(decoded):
    update_json(decoded / "config.json", quantization_config=BLOCKS)
    assert_reads_as(decoded, decoded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight is FP8, but its scale"),
        (lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(3, 1)}), "is not a scale for"),
        (lambda t: t[f"{UP}.weight_scale_inv"].fill_(torch.nan), f"{UP}.weight in .* holds NaN"),
        (lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(64)}), "holds .*pre_quant_scale"),
        (lambda t: t.update({f"{UP}.weight": torch.ones(192, 64)}), "holds .*weight_scale_inv"),
    ],
)
def test_bad_tensors(decoded, tmp_path, change, message):
    edit_tensors(folder := ship(decoded), change)
    with pytest.raises(ModelError, match=message):
        quantize(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (BLOCKS | {"weight_block_size": [0, 128]}, "impossible FP8 block"),
        (BLOCKS | {"weight_block_size": "128"}, "impossible FP8 block"),
        (compressed(num_bits=4), "already quantized"),
        (compressed(type="int"), "already quantized"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "already quantized"),
    ],
)
def test_bad_entries(decoded, entry, message):
    with pytest.raises(ModelError, match=message):
        Source(ship(decoded, entry), False)
