"""The jobs of docs/migration.md at their real size: time and peak memory, a JSON line a command.

python benchmarks/seed_jobs.py WORK [--jobs NAME...] [--blocks N]

Weights are random, in the real models' shapes and files. A model gets as many of its blocks as
the disk holds. Each command runs as typed, in a process of its own.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from random_models import random_tensor, write_model
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny_falcon import make_legacy
from tiny_vila import ROOT_CONFIG, projector_shapes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The source, the Fisher pass's files, and the result twice.
DISK_FOR_EACH_SOURCE_BYTE = 2
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
SIGLIP |= {"num_attention_heads": 16, "image_size": 448, "patch_size": 14}
MEASURED = """
import atexit, json, torch

@atexit.register
def peaks():
    # getrusage would count the parent's peak too.
    host = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**20
    found = {"GPU GiB": torch.cuda.max_memory_reserved() / 2**30, "host GiB": host}
    open("peaks.json", "w").write(json.dumps({key: round(n, 1) for key, n in found.items()}))
"""
HELD = """
if torch.cuda.is_available():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 24 * 2**30 / total))
"""
AUTOAWQ = """
from awq import AutoAWQForCausalLM
from transformers import AutoTokenizer
model = AutoAWQForCausalLM.from_pretrained("model", {})
quant_config = dict(zero_point=True, q_group_size=128, w_bit=4, version="GEMM")
model.quantize(AutoTokenizer.from_pretrained("model"), quant_config=quant_config)
model.save_quantized("out")
"""
RELOAD = f"""
from awq import AutoAWQForCausalLM
model = AutoAWQForCausalLM.from_quantized("out")
assert model(torch.arange(32, device="{DEVICE}")[None]).logits.isfinite().all()
"""


def entry(flags):
    words = shlex.split(f"awq.entry --model_path model --w_bit 4 --q_group_size 128 {flags}")
    return f"import runpy, sys; sys.argv = {words}; runpy.run_module('awq.entry', None, '__main__')"


LLM_AWQ = {
    "--run_awq": entry("--run_awq --dump_awq awq_cache/-w4-g128.pt"),
    "--load_awq": entry("--load_awq awq_cache/-w4-g128.pt --q_backend real --dump_quant w.pt"),
}


def write_part(folder, config, shapes):
    folder.mkdir()
    random = torch.Generator(DEVICE).manual_seed(0)
    tensors = {name: random_tensor(shape, random) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return config


def write_nvila(folder, blocks):
    write_model(folder / "llm", "Qwen2-7B", blocks, DEVICE, vocabulary=151648)
    llm = json.loads((folder / "llm/config.json").read_text())
    tower = transformers.SiglipVisionConfig(**SIGLIP, architectures=["SiglipVisionModel"])
    with torch.device("meta"):
        tensors = transformers.SiglipVisionModel(tower).state_dict()
    of_tower = {f"vision_model.{name}": tensor.shape for name, tensor in tensors.items()}
    kind, width, side = "mlp_downsample_2x2_fix", 3 * tower.hidden_size, tower.image_size
    of_projector = {}
    for position, shape in projector_shapes(kind, width, llm["hidden_size"]).items():
        of_projector |= {f"layers.{position}.weight": shape, f"layers.{position}.bias": shape[:1]}
    projector = {"mm_projector_type": kind, "model_type": "v2l_projector"}
    config = ROOT_CONFIG | {
        "hidden_size": llm["hidden_size"],
        "mm_hidden_size": width,
        "s2_scales": f"{side},{2 * side},{3 * side}",
        "s2_max_split_size": side,
        "llm_cfg": llm,
        "vision_tower_cfg": write_part(folder / "vision_tower", tower.to_dict(), of_tower),
        "mm_projector_cfg": write_part(folder / "mm_projector", projector, of_projector),
    }
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": side, "width": side},
    }
    (folder / "vision_tower/preprocessor_config.json").write_text(json.dumps(sizes))


def write_llama_2(folder, blocks):
    write_model(folder, "Llama-2-7B", blocks, DEVICE, vocabulary=32000, dtype=torch.float16)


def write_falcon(folder, blocks):
    write_model(folder, "Falcon-40B", blocks, DEVICE, vocabulary=65024)
    make_legacy(folder)


def write_70b(folder, blocks):
    write_model(folder, "70B", blocks, DEVICE, vocabulary=128256)


class Job(NamedTuple):
    write: Callable
    blocks: int
    block_bytes: float
    commands: dict


JOBS = {
    "NVILA-8B-Video": Job(write_nvila, 28, 0.47e9, LLM_AWQ),
    "Llama-2-7B": Job(write_llama_2, 32, 0.41e9, {k: HELD + code for k, code in LLM_AWQ.items()}),
    "Falcon-40B": Job(
        write_falcon, 60, 1.36e9, {"quantize": AUTOAWQ.format(""), "from_quantized": RELOAD}
    ),
    "70B": Job(
        write_70b,
        80,
        1.72e9,
        {"quantize": AUTOAWQ.format('use_cache=False, max_memory={0: "70GIB", "cpu": "120GiB"}')},
    ),
}


def measure(code, folder):
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "SALIQ_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", MEASURED + code], cwd=folder, env=variables, check=True)
    seconds = round(time.perf_counter() - started, 1)
    return {"seconds": seconds} | json.loads((folder / "peaks.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--blocks", type=int, help="at most so many")
    args = parser.parse_args()
    for name in args.jobs:
        job, folder = JOBS[name], args.work.absolute() / name
        (folder / "model").mkdir(parents=True)
        room = shutil.disk_usage(folder).free / DISK_FOR_EACH_SOURCE_BYTE
        blocks = min(job.blocks, args.blocks or job.blocks, int(room / job.block_bytes) - 3)
        job.write(folder / "model", blocks)
        torch.cuda.empty_cache()
        for command, code in job.commands.items():
            asked = {"model": name, "blocks": blocks, "of": job.blocks, "command": command}
            print(json.dumps(asked | measure(code, folder)), flush=True)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
