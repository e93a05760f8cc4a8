"""Five jobs that llm-awq and AutoAWQ cannot finish, each as typed and in a process of its own.

They use the GPU if there is one. The models' short contexts keep the default calibration cheap.
"""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
from runs import tensors_in
from runtime.checkpoints import IDS, assert_same_output, edit_json, read_tensors, write_tensors
from tiny import save_tiny, tiny_model
from tiny_falcon import save_falcon
from tiny_vila import save_tiny_vila
from transformers import AutoModelForCausalLM

import saliq
from awq.quantize.pre_quant import apply_awq

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"hidden_size": 128, "max_position_embeddings": 32}
SEARCH = "-m awq.entry --model_path {} --w_bit 4 --q_group_size 128 --run_awq --dump_awq {}"
CACHE_FILE = "awq_cache/-w4-g128.pt"
PREAMBLE = """
import json, torch
from awq import AutoAWQForCausalLM
from transformers import AutoTokenizer, AwqConfig
path, out = "model", "out"
tokenizer = AutoTokenizer.from_pretrained(path)
quant_config = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
"""


@pytest.fixture
def python(tmp_path, tmp_path_factory):
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)]  # noqa: PTH100
    cache = tmp_path_factory.getbasetemp() / "five-jobs-cache"
    settings = {
        "HF_HUB_OFFLINE": "1",
        "SALIQ_CACHE": str(cache),
        "PYTHONPATH": os.pathsep.join(paths),
    }

    def run(*arguments):
        command, environment = [sys.executable, *arguments], os.environ | settings
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def assert_search_fits(file, folder):
    """Its scales keep the function, and it clips in groups of 128."""
    found = torch.load(file, weights_only=True)
    model, original = (AutoModelForCausalLM.from_pretrained(folder, dtype="float32") for _ in "ab")
    assert {producer.split(".")[2] for producer, _, _ in found["scale"]} == {"0", "1"}
    assert any((scale != 1).any() for _, _, scale in found["scale"])
    apply_awq(model, found | {"clip": []})
    assert_same_output(model, original, 1e-3)
    assert dict(found["clip"])["model.layers.1.mlp.down_proj"].shape == (128, 1, 1)
    apply_awq(model, found | {"scale": []})


@torch.no_grad()
def relative_error(logits, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(IDS).logits
    return (logits.float().cpu() - expected).norm() / expected.norm()


def test_1_the_root_of_a_vila_checkpoint(tmp_path, python):
    root = save_tiny_vila(tmp_path / "NVILA-8B-Video", llm=SIZES)
    edit_json(root / "llm" / "tokenizer_config.json", model_max_length=32)
    done = python(*shlex.split(SEARCH.format("NVILA-8B-Video/", CACHE_FILE)))
    assert f"on {DEVICE}" in done.stderr
    assert "sequence length is longer" not in done.stderr
    assert_search_fits(tmp_path / CACHE_FILE, root / "llm")


def save_deep(folder, blocks, **sizes):
    """One random block, repeated."""
    save_tiny(folder, dtype=torch.float16, num_hidden_layers=1, initializer_range=0.02, **sizes)
    tensors = read_tensors(folder)
    copies = {
        name.replace(".0.", f".{index}."): tensor.clone()
        for name, tensor in tensors.items()
        for index in range(blocks if ".0." in name else 1)
    }
    write_tensors(folder, copies)
    edit_json(folder / "config.json", num_hidden_layers=blocks)
    return sum(tensor.nbytes for tensor in copies.values())


def test_2_eighty_blocks_that_do_not_fit_the_gpu(tmp_path, python):
    script = """
model = AutoAWQForCausalLM.from_pretrained(
    path, use_cache=False, max_memory={0: "70GIB", "cpu": "120GiB"}
)
model.quantize(tokenizer, quant_config=quant_config, max_calib_samples=4)
model.save_quantized(out)
"""
    if DEVICE == "cuda":
        size = save_deep(
            tmp_path / "model", 80, **SIZES | {"hidden_size": 1024, "intermediate_size": 1024}
        )
        share = f"{size // 2} / torch.cuda.get_device_properties(0).total_memory"
        script = f"torch.cuda.set_per_process_memory_fraction({share})\n{script}"
    else:
        save_deep(tmp_path / "model", 80, **SIZES)
    assert f"on {DEVICE}" in python("-c", PREAMBLE + script).stderr
    assert sum(key.endswith(".qweight") for key in tensors_in(tmp_path / "out")) == 80 * 7
    with torch.no_grad():
        logits = saliq.load(tmp_path / "out", "float32")(IDS.to(DEVICE)).logits
    assert relative_error(logits, tmp_path / "model") < 0.5


def test_3_quantize_then_generate_through_transformers(tmp_path, python):
    first = """
model = AutoAWQForCausalLM.from_pretrained(path, device_map="auto")
model.quantize(tokenizer, quant_config=quant_config)
model.model.config.quantization_config = AwqConfig(
    bits=quant_config["w_bit"],
    group_size=quant_config["q_group_size"],
    zero_point=quant_config["zero_point"],
    version=quant_config["version"].lower(),
).to_dict()
model.save_quantized(out)
tokenizer.save_pretrained(out)
"""
    second = """
import awq
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("out", torch_dtype=torch.float16, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained("out")
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
).to(model.device)
torch.save(model.generate(**inputs, max_new_tokens=6, min_new_tokens=6), "reply.pt")
"""
    model = tiny_model(dtype=torch.bfloat16, **SIZES)
    save_tiny(tmp_path / "model", model=model)
    (tmp_path / "out").mkdir()
    python("-c", PREAMBLE + first)
    entry = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (entry["version"], entry["group_size"], entry["backend"]) == ("gemm", 128, "auto")
    python("-c", second)
    reply = torch.load(tmp_path / "reply.pt")
    assert reply.device.type == DEVICE
    # Each token is the likeliest by the float32 model, but for float16's noise.
    logits = saliq.load(tmp_path / "out", "float32", "cpu")(reply.cpu()).logits[0, -7:-1]
    chosen = logits.gather(1, reply[0, -6:, None].cpu())[:, 0]
    assert (logits[:, 1:].amax(1) - chosen < 0.05).all()


def test_4_falcon_40b_loads_again(tmp_path, python):
    script = f"""
model = AutoAWQForCausalLM.from_pretrained(path)
model.quantize(tokenizer, quant_config=quant_config, max_calib_samples=8, max_calib_seq_len=64)
model.save_quantized(out)
model = AutoAWQForCausalLM.from_quantized(out)
assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
torch.save(model(torch.tensor({IDS.tolist()}, device="{DEVICE}")).logits, "logits.pt")
"""
    sizes = {"hidden_size": 128, "dtype": torch.bfloat16}
    save_falcon(tmp_path / "model", "40b", legacy=True, **sizes)
    python("-c", PREAMBLE + script)
    native = save_falcon(tmp_path / "native", "40b", **sizes)
    assert relative_error(torch.load(tmp_path / "logits.pt"), native) < 0.3


def test_5_llama_2_with_its_cache_on(tmp_path, python):
    sizes = SIZES | {"num_key_value_heads": 4, "use_cache": True, "dtype": torch.float16}
    folder = save_tiny(tmp_path / "Llama-2-7b-chat-hf", **sizes)
    assert f"on {DEVICE}" in python(*shlex.split(SEARCH.format(folder.name, CACHE_FILE))).stderr
    assert_search_fits(tmp_path / CACHE_FILE, folder)
