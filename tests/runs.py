"""Small quantization runs, and reading what they leave."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import tiny_tokenizer

import saliq
from saliq.calibration import prepare
from saliq.core.divergence import Comparison
from saliq.formats import awq_gemm
from saliq.runtime.loading import SavedModel

ROWS = torch.randint(1, 257, (10, 48), generator=torch.Generator().manual_seed(0)).tolist()


def quantize(model, out, **options):
    settings = {"calib": ROWS, "samples": 8, "seq_len": 48, "group_size": 32, "progress": False}
    return saliq.quantize(model, out, **settings | options)


def tensors_in(folder):
    return {k: t for shard in folder.glob("*.safetensors") for k, t in load_file(shard).items()}


def weight_bytes(folder):
    files = [*folder.glob("*.safetensors"), *folder.glob("*.tensors")]
    assert files
    return {file.name: file.read_bytes() for file in files}


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def all_bytes(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def dequantized(tensors, layer):
    parts = {part: tensors[f"{layer}.{part}"] for part in awq_gemm.TENSOR_NAMES}
    return awq_gemm.decode(parts).dequantize()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@torch.no_grad()
def divergence(model, folder, rows=ROWS[-2:]):
    """KL from `model` to the checkpoint in `folder`, as it runs once it is loaded."""
    ids = torch.tensor(rows)
    quantized = saliq.load(folder, dtype=torch.float32, device="cpu")
    expected, actual = (m(ids).logits.float().log_softmax(-1) for m in (model, quantized))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@torch.no_grad()
def held_out_kl(source, folder):
    original = SavedModel(source).load(torch.float32, torch.device("cpu"))
    quantized, comparison = saliq.load(folder, torch.float32, "cpu"), Comparison()
    rows = prepare(None, tiny_tokenizer(), samples=0, seq_len=48, seed=0, vocab_size=264).held_out
    for row in (row for kind in rows.values() for row in kind):
        comparison.add(*(model(torch.tensor([row])).logits[0] for model in (original, quantized)))
    return comparison.kl
