"""`--load_awq` goes a block at a time, and writes what the functions for a whole model give."""

import subprocess
import sys

import pytest
import torch
from awq_package.test_entry import run
from shipping import any_tiny
from tiny import save_tiny
from transformers import AutoModelForCausalLM

import saliq
from awq.quantize.pre_quant import apply_awq
from awq.quantize.quantizer import pseudo_quantize_model_weight, real_quantize_model_weight
from saliq.layers.activations import fold_activation_scales

GRID, Q_CONFIG = "--w_bit 4 --q_group_size 32", {"zero_point": True, "q_group_size": 32}
LLAMA = "model.layers.1.", ("input_layernorm", "self_attn.q_proj", 64), "self_attn.q_proj"
GEMMA = {"tie_word_embeddings": True, "head_dim": 16}
CASES = {
    "llama": ({}, *LLAMA),
    "gemma": (GEMMA, *LLAMA),
    "mixtral": ({}, *LLAMA),
    "gpt2": ({}, "transformer.h.1.", ("ln_2", "mlp.c_fc", 64), "attn.c_proj"),
    "gpt_neox": (
        {},
        "gpt_neox.layers.1.",
        ("mlp.act", "mlp.dense_4h_to_h", 128),
        "attention.dense",
    ),
}


def search_for(block, scale, clipped):
    producer, consumer, channels = scale
    return {
        "scale": [(block + producer, (block + consumer,), torch.linspace(0.5, 2, channels))],
        "clip": [(block + clipped, torch.full((64, 2, 1), 0.1))],
    }


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("family", CASES)
def test_both_dumps_are_those_of_the_whole_model(tmp_path, caplog, family):
    settings, *names = CASES[family]
    source = save_tiny(tmp_path / "source", model=any_tiny(family, **settings))
    torch.save(search := search_for(*names), "found.pt")
    run(source, f"{GRID} --load_awq found.pt --q_backend real --dump_quant v2.pt")
    run(source, f"{GRID} --load_awq found.pt --dump_fake fake")
    assert "whole model" not in caplog.text
    assert caplog.text.count("stay float") == (family == "mixtral")

    real, fake = loaded(source), loaded(source)
    for model, rounded in (
        (real, real_quantize_model_weight),
        (fake, pseudo_quantize_model_weight),
    ):
        apply_awq(model, search)
        rounded(model, 4, Q_CONFIG)
    fold_activation_scales(fake)
    assert_same(torch.load("v2.pt"), real.state_dict())
    assert_same(AutoModelForCausalLM.from_pretrained("fake").state_dict(), fake.state_dict())


def test_a_search_that_reaches_past_a_block_is_applied_to_the_whole(source, caplog):
    search = {"scale": [("model.norm", ("lm_head",), torch.full((64,), 2.0))], "clip": []}
    torch.save(search, "found.pt")
    run(source, f"{GRID} --load_awq found.pt --dump_fake fake")
    assert "whole model" in caplog.text
    assert torch.equal(loaded("fake").model.norm.weight, loaded(source).model.norm.weight / 2)


def test_a_failure_leaves_the_earlier_dump(source, tmp_path):
    run(source, f"{GRID} --dump_fake fake")
    before = {path: path.read_bytes() for path in (tmp_path / "fake").iterdir()}
    torch.save(search_for("model.layers.7.", *LLAMA[1:]), "other.pt")
    with pytest.raises(saliq.ModelError, match="another model's"):
        run(source, f"{GRID} --load_awq other.pt --dump_fake fake")
    damaged = any_tiny()
    damaged.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(saliq.ModelError, match=r"layers\.1\.mlp\.up_proj holds NaN"):
        run(save_tiny(tmp_path / "damaged", model=damaged), f"{GRID} --dump_fake fake")
    assert {path: path.read_bytes() for path in (tmp_path / "fake").iterdir()} == before


GROWTH = """
import sys, torch
from awq import entry
from saliq.quantization.memory.budget import peak_so_far

for flags in sys.argv[1:]:
    entry.run(flags.split())
    print("peak", peak_so_far(torch.device("cpu")).host)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_blocks(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "dtype": torch.float16}
    save_tiny(tmp_path / "few", num_hidden_layers=12, **sizes)
    save_tiny(tmp_path / "many", num_hidden_layers=48, **sizes)
    torch.save({"scale": [], "clip": []}, "found.pt")
    commands = [
        f"--model_path {name} {GRID} --load_awq found.pt {dump}"
        for name in ("few", "many")
        for dump in ("--dump_fake fake", f"--q_backend real --dump_quant {name}-v2.pt")
    ]
    said = subprocess.check_output([sys.executable, "-c", GROWTH, *commands], text=True)
    peaks = [int(line.split()[1]) for line in said.splitlines() if line.startswith("peak")]
    assert peaks[-1] - peaks[1] < (tmp_path / "many/model.safetensors").stat().st_size / 4
