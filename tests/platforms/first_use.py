"""The README's commands on a tiny model, in the current folder. It needs no extra, nor pytest."""

import importlib.util
import sys
from pathlib import Path

from tiny import save_tiny

import saliq
from saliq.cli import main


def command(line):
    sys.argv = ["saliq", *line.split()]
    try:
        main()
    except SystemExit as stop:
        return stop.code or None


def use():
    save_tiny(Path("modèle"))
    for line in (
        "inspect modèle",
        "quantize modèle 结果 --samples 4 --seq-len 32 --device cpu",
        "quantize modèle 结果 --effort rtn --overwrite --device cpu",
        "generate 结果 --prompt Hello --max-new-tokens 4 --device cpu",
        "eval 结果 --against modèle --windows 1 --length 32 --device cpu",
        "report 结果",
        "inspect 结果",
        "convert 结果 other --format compressed-tensors",
        "convert 结果 other --format dense --overwrite",
        "push 结果 acme/otter --dry-run",
    ):
        assert (failure := command(line)) is None, f"saliq {line}: {failure}"
    for line, extra, module in (
        ("convert 结果 x.gguf", "gguf", "gguf"),
        ("serve 结果", "serve", "uvicorn"),
    ):
        if importlib.util.find_spec(module) is None:
            assert f"[{extra}]" in command(line)
    model = saliq.load("结果", device_map="disk", offload_folder="offloaded")
    assert model(model.dummy_inputs["input_ids"]).logits.isfinite().all()
    importlib.import_module("awq.entry")


if __name__ == "__main__":
    use()
