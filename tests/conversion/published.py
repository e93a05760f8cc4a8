"""Checkpoints as other tools publish them, written without saliq. Each returns its dense model."""

import torch
from runtime.checkpoints import edit_json, write_tensors
from tiny import save_tiny, tiny_model

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _words(codes):
    """Along the last axis."""
    return (codes.long().unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int().contiguous()


def _save(folder, parts_of, entry):
    """`parts_of(name, shape)` makes up a layer: its tensors, and the weight that they stand for."""
    model = tiny_model()
    save_tiny(folder, model=model)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            parts, module.weight.data = parts_of(name, tensors.pop(f"{name}.weight").shape)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    write_tensors(folder, tensors)
    edit_json(folder / "config.json", quantization_config=entry)
    return model


def _integers(shape, size, is_reordered, is_symmetric=False):
    outputs, inputs = shape
    index = (torch.randperm(inputs) if is_reordered else torch.arange(inputs)) // size
    steps = (0.01 + 0.02 * torch.rand(outputs, inputs // size)).half()
    zeros = torch.full(steps.shape, 8) if is_symmetric else torch.randint(6, 10, steps.shape)
    codes = torch.randint(16, shape)
    return codes, steps, zeros, index.int(), (codes - zeros[:, index]) * steps[:, index].float()


def save_gptq(folder, is_reordered=False, mlp_size=32, offset=1, entry=None):
    """Zero points are stored less `offset`. With another tool's `entry`, there is no index."""

    def parts_of(name, shape):
        size = mlp_size if ".mlp." in name else 32
        codes, steps, zeros, index, weight = _integers(shape, size, is_reordered)
        parts = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - offset), "scales": steps.T}
        parts = {part: tensor.contiguous() for part, tensor in parts.items()}
        return parts | ({} if entry else {"g_idx": index}), weight

    own = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    own |= {"desc_act": is_reordered, "checkpoint_format": "gptq" if offset else "gptq_v2"}
    own |= {"dynamic": {r"+:.*\.mlp\.": {"group_size": mlp_size}}} if mlp_size != 32 else {}
    return _save(folder, parts_of, entry or own)


def save_pack_quantized(folder, is_reordered=False, mlp_size=32):
    def parts_of(name, shape):
        size = mlp_size if ".mlp." in name else 32
        codes, steps, _, index, weight = _integers(shape, size, is_reordered, is_symmetric=True)
        parts = {"weight_packed": _words(codes), "weight_scale": steps}
        parts |= {"weight_shape": torch.tensor(shape)}
        return parts | ({"weight_g_idx": index} if is_reordered else {}), weight

    weights = {"num_bits": 4, "strategy": "group", "actorder": "group" if is_reordered else None}
    groups = {
        "all": {"targets": ["Linear"], "weights": weights | {"group_size": 32}},
        "mlp": {"targets": [r"re:.*\.mlp\."], "weights": weights | {"group_size": mlp_size}},
    }
    entry = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return _save(folder, parts_of, entry | {"config_groups": groups, "ignore": ["lm_head"]})


def save_modelopt(folder, algorithm):
    def parts_of(_, shape):
        codes, scale = torch.randint(16, shape), torch.tensor(1.3e-4)
        steps = (100 + 300 * torch.rand(shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
        levels = MAGNITUDES[codes % 8] * (1 - 2 * (codes // 8))
        parts = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": steps}
        parts |= {"weight_scale_2": scale, "input_scale": torch.tensor(0.02)}
        return parts, levels * steps.float().repeat_interleave(16, 1) * scale

    return _save(folder, parts_of, {"quant_method": "modelopt", "quant_algo": algorithm})
