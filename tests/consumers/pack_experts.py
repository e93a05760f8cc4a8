"""Runs in compressed-tensors' environment: packs a folder's experts, and unpacks them again.

Usage: pack_experts.py FLOAT PACKED UNPACKED symmetric|asymmetric
"""

import json
import shutil
import sys
from pathlib import Path

from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

source, packed, unpacked = map(Path, sys.argv[1:4])
grid = QuantizationArgs(num_bits=4, group_size=32, symmetric=sys.argv[4] == "symmetric")
scheme = QuantizationScheme(targets=["re:.*experts.*"], weights=grid)
tensors = {folder: load_file(source / "model.safetensors") for folder in (packed, unpacked)}
for key in [key for key in tensors[packed] if ".experts." in key]:
    weight = tensors[packed].pop(key)
    steps, zeros = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=2), grid)
    floats = {"weight": weight, "weight_scale": steps.to(weight.dtype), "weight_zero_point": zeros}
    parts = PackedQuantizationCompressor.compress(floats, scheme)
    tensors[packed] |= {key.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    tensors[unpacked][key] = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
for folder, content in tensors.items():
    save_file(content, shutil.copytree(source, folder) / "model.safetensors")
entry = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
config = json.loads((packed / "config.json").read_text())
config["quantization_config"] = json.loads(entry.model_dump_json())
(packed / "config.json").write_text(json.dumps(config))
