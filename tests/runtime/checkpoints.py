"""AWQ checkpoints written without saliq, and the dense models that they stand for."""

import json

import psutil
import torch
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_model
from transformers.pytorch_utils import Conv1D

IDS = torch.arange(1, 41).view(2, 20) * 6
NIBBLE_OF_COLUMN = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


def pack(codes):
    return (codes.long().unflatten(1, (-1, 8)) << 4 * NIBBLE_OF_COLUMN).sum(-1).int()


def round_in_place(linear, group_size, steps_dtype):
    weight = linear.weight.data if isinstance(linear, Conv1D) else linear.weight.data.T
    groups = weight.float().unflatten(0, (-1, len(weight) if group_size == -1 else group_size))
    low, high = groups.aminmax(dim=1, keepdim=True)
    steps = ((high - low) / 15).to(steps_dtype)
    zeros = (-low / steps).round().clamp(0, 15)
    codes = ((groups / steps).round() + zeros).clamp(0, 15)
    weight.copy_(((codes - zeros) * steps).flatten(0, 1))
    return {
        "qweight": pack(codes.flatten(0, 1)),
        "qzeros": pack(zeros[:, 0]),
        "scales": steps[:, 0].contiguous(),
    }


def save_packed(folder, model=None, *, skip=("lm_head", "score"), group_size=32, steps=torch.half):
    """Write `model` as AWQ gemm, and return it dense with the same rounded weights."""
    model = tiny_model() if model is None else model
    save_tiny(folder, model=model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(skip):
            tensors.pop(f"{name}.weight", None)
            parts = round_in_place(module, group_size, steps)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    write_tensors(folder, tensors)
    entry = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    edit_json(folder / "config.json", quantization_config=entry | {"zero_point": True})
    return model


def read_tensors(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors, shards=1):
    (folder / "model.safetensors").unlink()
    files = ["model.safetensors"] if shards == 1 else [f"{i}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        held = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def assert_same_output(model, reference, tolerance=1e-4):
    actual = model(IDS.to(model.device))[0].float().cpu()
    torch.testing.assert_close(actual, reference(IDS)[0], atol=tolerance, rtol=tolerance)


def limit_memory(monkeypatch, free):
    """Have the host and every GPU report so many bytes free."""
    reported = psutil.virtual_memory()._replace(available=free)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: reported)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free, 80 << 30))
