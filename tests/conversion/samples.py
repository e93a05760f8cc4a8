"""Quantized checkpoints to convert, and ways to look into the results."""

import json

import torch
from runtime.checkpoints import edit_json, read_tensors, save_packed, write_tensors
from safetensors.torch import load_file
from tiny import save_tiny, tiny_model
from tiny_falcon import make_legacy, tiny_falcon

import saliq

LOSSLESS = ("awq", "awq-gemv", "awq-gemv-fast", "llm-awq", "compressed-tensors", "gptq")
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 4}
DOWN = "model.layers.0.mlp.down_proj"
# Every linear is a multiple of 64 both ways, as marlin needs.
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def quantized(folder, source, **options):
    saliq.quantize(source, folder, effort="rtn", progress=False, **options)
    return folder


def all_tensors(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(all_tensors(actual), all_tensors(expected), atol=0, rtol=0)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_entry(folder, drop=(), **changes):
    entry = config_of(folder)["quantization_config"] | changes
    kept = {key: value for key, value in entry.items() if key not in drop}
    edit_json(folder / "config.json", quantization_config=kept)
    return folder


def edit_tensors(folder, changes):
    """A value of `None` removes the tensor."""
    tensors = read_tensors(folder) | changes
    write_tensors(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    return folder


def make_legacy_entry(folder, group_size=32):
    config = config_of(folder)
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    entry = {"zero_point": True, "q_group_size": group_size, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(entry))
    return folder


def save_scaled_neox(folder):
    """GPT-NeoX with uneven `act.scales`, as AutoAWQ writes it. Returns the equal dense model."""
    model = save_packed(
        folder, tiny_model("gpt_neox", num_key_value_heads=4), skip=("embed_out", "lm_head")
    )
    scales = {}
    for index, block in enumerate(model.gpt_neox.layers):
        divisor = torch.linspace(0.5, 2 + index, model.config.intermediate_size).half()
        block.mlp.dense_4h_to_h.weight.data /= divisor
        scales[f"gpt_neox.layers.{index}.mlp.act.scales"] = divisor
    edit_tensors(folder, scales)
    return model


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in sorted(folder.rglob("*"))}


def _packed(folder, model=None, **options):
    save_packed(folder, model, **options)
    return folder


def _converted(folder, format, **options):
    saliq.convert(_packed(folder.with_name(f"{folder.name}-source"), **options), folder, format)
    return folder


def _skipping(folder, floats, declared, model=None):
    _packed(folder, model, skip=("lm_head", *floats))
    return edit_entry(folder, modules_to_not_convert=declared)


def _marlin(folder):
    source = save_tiny(folder.with_name(f"{folder.name}-source"), **WIDE)
    return quantized(folder, source, symmetric=True, format="awq-marlin")


def _falcon_with_ones(folder):
    return _converted(folder, "awq", model=tiny_falcon())


def _experts(folder, **options):
    source = save_tiny(folder.with_name(f"{folder.name}-source"), "mixtral", **MIXTURE)
    return quantized(folder, source, **options)


def _symmetric(folder, **options):
    source = save_tiny(folder.with_name(f"{folder.name}-source"))
    return quantized(folder, source, symmetric=True, **options)


def _gptq(folder, **options):
    return _symmetric(folder, format="gptq", **options)


def _stopped(folder):
    edit_json(_packed(folder) / "config.json", transformers_weights="none")
    return folder


def _per_channel_gptq(folder):
    """As other tools write it, with one group in a row."""
    tensors = read_tensors(_converted(folder, "gptq", group_size=-1))
    rows = {key: t[:1].clone() for key, t in tensors.items() if key.endswith((".scales", "zeros"))}
    indices = {key: torch.zeros_like(t) for key, t in tensors.items() if key.endswith(".g_idx")}
    (folder / "saliq-conversion.json").unlink()
    return edit_entry(edit_tensors(folder, rows | indices), group_size=-1)


def _scaled_neox(folder):
    save_scaled_neox(folder)
    return folder


def _undeclared_float(folder):
    _converted(folder, "compressed-tensors", skip=("lm_head", "o_proj"))
    return edit_entry(folder, ignore=["lm_head", r"re:.*\.0\.self_attn\.o_proj"])


def _with_head(folder, **options):
    source = save_tiny(folder.with_name(f"{folder.name}-source"))
    return quantized(folder, source, head_bits=8, **options)


def _head_not_named(folder):
    groups = config_of(_with_head(folder))["quantization_config"]["config_groups"]
    groups["group_1"]["targets"] = 7
    return edit_entry(folder, config_groups=groups)


# How to make each checkpoint, and what transformers and vLLM are to object to first.
CASES = {
    "sound": (_packed, None, None),
    "per channel": (lambda f: _packed(f, group_size=-1), None, None),
    "legacy file": (
        lambda f: make_legacy_entry(_packed(f)),
        "no quantization_config",
        "--quantization",
    ),
    "legacy keys": (
        lambda f: edit_entry(_packed(f), ["bits", "group_size"], w_bit=4, q_group_size=32),
        "no group_size",
        None,
    ),
    "no zero_point": (lambda f: edit_entry(_packed(f), ["zero_point"]), None, "lacks zero_point"),
    "wrong group size": (lambda f: edit_entry(_packed(f), group_size=64), "size 64", "size 64"),
    "wrong version": (
        lambda f: edit_entry(_converted(f, "awq-gemv"), version="gemm"),
        "tensors are awq-gemv",
        "tensors are awq-gemv",
    ),
    "group of 16": (lambda f: _packed(f, group_size=16), None, "not 16"),
    "marlin": (_marlin, "refuses the marlin", "as gemm"),
    "suffix": (lambda f: _skipping(f, ["o_proj"], ["o_proj"]), None, None),
    "regex": (lambda f: _skipping(f, ["o_proj"], [r".*\.o_proj"]), None, "Stored in float"),
    "infix": (
        lambda f: _skipping(f, ["gate_proj", "up_proj", "down_proj"], ["mlp.", "lm_head"]),
        "Stored in float",
        None,
    ),
    "undeclared": (lambda f: _skipping(f, ["o_proj"], None), "Stored in float", None),
    "gate": (lambda f: _skipping(f, [], ["gate"]), None, "Stored packed"),
    "half of qkv": (lambda f: _skipping(f, ["k_proj"], ["k_proj"]), None, "run as one"),
    "packed head": (lambda f: _packed(f, skip=()), "output head", "cannot pad"),
    "gpt2": (lambda f: _packed(f, tiny_model("gpt2")), "Conv1D", None),
    "gpt2 as gptq": (
        lambda f: _converted(f, "gptq", model=tiny_model("gpt2")),
        "initializer",
        "without zero points",
    ),
    "bigcode": (
        lambda f: _converted(f, "awq", model=tiny_model("gpt_bigcode", num_key_value_heads=1)),
        "initializer",
        "refuses",
    ),
    "experts with zero points": (
        lambda f: _experts(f, format="compressed-tensors", symmetric=False),
        "no zero points for experts",
        None,
    ),
    "falcon left packed": (
        lambda f: edit_entry(
            _converted(f, "compressed-tensors", model=tiny_falcon()), ["dequantize"]
        ),
        "initializer",
        None,
    ),
    "gptq per channel": (_per_channel_gptq, "ignores the zero", "without zero points"),
    "experts": (_experts, None, None),
    "experts as awq": (lambda f: _experts(f, format="awq"), "none of these packed", None),
    "experts per channel": (
        lambda f: _experts(f, format="awq", group_size=-1),
        "none of these packed",
        "without groups",
    ),
    "act-order": (
        lambda f: edit_entry(_gptq(f), desc_act=True),
        None,
        "reordered inputs",
    ),
    "gptq without desc_act": (lambda f: edit_entry(_gptq(f), ["desc_act"]), None, "lacks desc_act"),
    "gptq with a float block, undeclared": (
        lambda f: edit_entry(_gptq(f, skip="layers.0.mlp"), ["dynamic"]),
        "same layers in every",
        "Stored in float",
    ),
    "zero_point false": (lambda f: edit_entry(_symmetric(f), zero_point=False), None, None),
    "float experts beside packed ones": (
        lambda f: _experts(f, format="compressed-tensors", symmetric=True, skip="layers.0.*"),
        "that it merges",
        None,
    ),
    "head not declared": (
        lambda f: _packed(f, tiny_model(vocab_size=320), skip=()),
        "output head",
        "`lm_head` is not true",
    ),
    "needless stop": (_stopped, "transformers_weights", None),
    "falcon without scales": (lambda f: _packed(f, tiny_falcon()), "uninitialised", None),
    "falcon with ones": (_falcon_with_ones, None, "refuses the tensor"),
    "legacy falcon": (lambda f: make_legacy(_falcon_with_ones(f)), "legacy", "RWForCausalLM"),
    "neox with scales": (_scaled_neox, None, "refuses the tensor"),
    "compressed-tensors": (lambda f: _converted(f, "compressed-tensors"), None, None),
    "not ignored": (_undeclared_float, "layers.1.self_attn.o_proj", "layers.1.self_attn.o_proj"),
    "gptq": (
        lambda f: _converted(f, "gptq", skip=("lm_head", "o_proj")),
        None,
        "without zero points",
    ),
    "uneven gptq": (
        lambda f: _converted(f, "gptq", skip=("lm_head", DOWN)),
        "same layers in every",
        "without zero points",
    ),
    "gptq of two widths": (
        lambda f: _with_head(f, format="gptq", symmetric=True),
        "one width",
        "cannot pad",
    ),
    "head not named": (_head_not_named, "not the stored one", "not the stored one"),
}
