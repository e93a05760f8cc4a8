"""A result gets what its model needs, with the card and the licence, and nothing else."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import transformers
from runs import all_bytes, config_of, quantize
from tiny import save_tiny
from tiny_vila import save_tiny_vila

import saliq
from awq import AutoAWQForCausalLM
from saliq.checkpoint.side_files.selection import needed_by_name, side_files

SECRET = b'{"text": "swordfish"}'
PRIVATE = (
    *("train.jsonl", ".env", "optimizer.bin", "data.json", "trainer_state.json", "train.py"),
    *("notes.md", "run.log", "params.json", "README_internal.md", "license_keys.txt"),
    *("tokenizer.json.bak", "vocab.csv", "prompt.jinja", "wandb/run-1/config.json"),
    *("checkpoint-500/tokenizer.json", "checkpoint-500/README.md", "1_try/config.json"),
    *("additional_chat_templates/dialogues.json", "additional_chat_templates/.draft.jinja"),
)
PUBLIC = {
    "README.md": "A card.",
    "README_zh.md": "模型",
    "LICENSE": "Terms.",
    "USE_POLICY.md": "Be good.",
    "Notice.txt": "Built with.",
    "LICENSE.DeepSeek": "Copyright (c) them",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def litter(folder):
    put(folder, dict.fromkeys(PRIVATE, SECRET))
    (outside := folder.parent / "outside.json").write_bytes(SECRET)
    for name in ("link.txt", "NOTICE", "MODEL_CARD.md", "preprocessor_config.json"):
        if not (folder / name).exists():
            (folder / name).symlink_to(outside)
    return folder


def assert_clean(folder):
    for path, content in all_bytes(folder).items():
        assert b"swordfish" not in content and b"trainer_state" not in content, path


@pytest.fixture
def tuned(source, tmp_path):
    return litter(put(shutil.copytree(source, tmp_path / "tuned"), PUBLIC))


@pytest.mark.parametrize("format", ["awq", "dense"])
def test_a_fine_tunes_folder(tuned, out, capsys, format):
    (tuned / "README.md").chmod(0o600)
    quantize(tuned, out, effort="rtn", format=format, progress=True)
    assert_clean(out)
    found = {name: (out / name).read_text() for name in PUBLIC}
    assert found["README.md"].endswith("\nA card.\n")
    assert found | {"README.md": "A card."} == PUBLIC
    assert (out / "README.md").stat().st_mode & 0o077 == 0
    assert (out / "LICENSE").stat().st_mode == (tuned / "LICENSE").stat().st_mode
    (note,) = [line for line in capsys.readouterr().err.splitlines() if "Left behind" in line]
    assert ".env" in note and "checkpoint-500/" in note and "NOTICE (a link" in note
    assert "model.safetensors" not in note and "LICENSE" not in note


def test_a_result_that_holds_private_files(finished, tmp_path, out, caplog):
    result = litter(put(shutil.copytree(finished, tmp_path / "result"), PUBLIC))
    saliq.convert(result, out, "compressed-tensors")
    assert "data.json" in caplog.text
    AutoAWQForCausalLM.from_quantized(result).save_quantized(tmp_path / "saved")
    for folder in (out, tmp_path / "saved"):
        assert_clean(folder)
        assert {*PUBLIC, "saliq-scales.tensors"} <= set(map(str, all_bytes(folder)))


def test_every_part_of_a_vila_checkpoint(tmp_path, out):
    source = save_tiny_vila(tmp_path / "source", speech_tower_cfg={})
    put(source, {"speech_tower/config.json": {}, "speech_tower/model.safetensors": "weights"})
    needed = {path for path in all_bytes(source) if path.parent.name != "llm"}
    for part in ("", "llm", "vision_tower", "mm_projector", "speech_tower"):
        put(source / part, dict.fromkeys([*PRIVATE, "optimizer.safetensors"], SECRET))
    quantize(source, out, effort="rtn")
    assert_clean(out)
    for part in ("", "llm", "vision_tower"):
        put(out / part, dict.fromkeys(PRIVATE, SECRET))
    saliq.convert(out, tmp_path / "converted")
    assert_clean(tmp_path / "converted")
    assert needed <= all_bytes(tmp_path / "converted").keys()


def test_folders_of_links(source, tmp_path):
    source = put(shutil.copytree(source, tmp_path / "source"), PUBLIC)
    expected = side_files(source)
    assert {*PUBLIC, "tokenizer.json", "generation_config.json"} <= set(expected)
    for number, (path, content) in enumerate(all_bytes(source).items()):
        put(tmp_path / "blobs", {f"{number:040x}": content})
        targets = {"snapshot": tmp_path / "blobs" / f"{number:040x}", "linked": source / path}
        for folder, target in (targets | {"twice": tmp_path / "snapshot" / path}).items():
            (tmp_path / folder / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / path).symlink_to(target)
    for folder in ("snapshot", "linked", "twice"):
        assert side_files(tmp_path / folder) == expected


@pytest.mark.parametrize(
    ("name", "target", "is_taken"),
    [
        ("README.md", "project/README.md", False),
        ("README.md", "model/notes.md", False),
        ("LICENSE", "project/LICENSE.txt", True),
        ("vocab.txt", "home/id_rsa", False),
        ("generation_config.json", "home/credentials.json", False),
        ("tokenizer.json", "base/tokenizer.json", True),
        ("tokenizer.json", "base/tokenizer-v2.json", True),
        ("chat_template.jinja", "templates/v2.jinja", True),
    ],
)
def test_where_a_link_may_lead(tmp_path, name, target, is_taken):
    put(tmp_path, {target: "{}", "model/config.json": {}})
    (tmp_path / "model" / name).symlink_to(tmp_path / target)
    assert side_files(tmp_path / "model") == [name] * is_taken


MODELING = """
from .configuration_own import OwnConfig
from . import rotary
from .kernels.fused import gate
import json

if __name__ == "__main__":
    from .demo import run
    run("data.json")
"""


def test_what_settings_and_code_name(tmp_path):
    classes = {"AutoModel": "them/own--modeling_own.Own", "AutoConfig": "../train.Run"}
    tokenizer = {
        "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]},
        "fast_tokenizer_files": ["tokenizer.4.0.json"],
        "vocab_file": "../outside.json",
        "train_file": "data.json",
    }
    needed = {
        "tokenizer_config.json": tokenizer,
        "tokenizer.4.0.json": "",
        "modeling_own.py": MODELING,
        "configuration_own.py": "LOG = 'run.log', '.env', 'model.safetensors', 'x.' * 300",
        "rotary.py": "",
        "kernels/__init__.py": "",
        "kernels/fused.py": "from ..shared import x",
        "shared.py": "not Python at all (",
        "tokenization_own.py": "VOCAB_FILES_NAMES = {'vocab_file': 'world_v2.txt'}",
        "world_v2.txt": "",
        "video_preprocessor_config.json": {"font": "Roboto.ttf"},
        "Roboto.ttf": "",
        "qformer_tokenizer/vocab.txt": "",
        "params.json": {"dim": 64, "n_layers": 2},
        "tekken.json": "",
        "tokenizer.model.v7m1": "",
        "spk_dict.pt": "",
        "custom_generate/generate.py": "from .sampler import draw",
        "custom_generate/sampler.py": "",
        "modules.json": [{"path": "", "type": "stage.Own"}, {"path": "2_Dense"}, {"path": ".."}],
        "stage.py": "",
        "2_Dense/config.json": "",
        "2_Dense/model.safetensors": "",
    }
    unneeded = ("demo.py", "json.py", "kernels/bench.py", "2_Dense/eval.json", "model.safetensors")
    folder = put(litter(tmp_path / "model"), dict.fromkeys(unneeded, ""))
    put(folder, needed | {"config.json": {"auto_map": classes, "vocab_file": "data.json"}})
    assert side_files(folder) == sorted(needed)
    assert set(needed) <= set(needed_by_name(path.as_posix() for path in all_bytes(folder)))


def test_names_alone_rule_out_other_weights_and_training():
    unneeded = ["a.nemo", "a.keras", "a.npz", "last-checkpoint/config.json", "onnx/tokenizer.json"]
    needed = ["LICENSE", "config.json", "llm/config.json", "llm/vocab.json", "tokenizer.json"]
    assert needed_by_name([*unneeded, *needed, "data.json", "model.safetensors"]) == needed


def test_every_file_of_transformers_own_tokenizers(tmp_path):
    names = set()
    for file in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", file.read_text(), re.S | re.M):
            names.update(re.findall(r':\s*"([^"/]+)"', table))
    assert len(names) > 15
    assert set(side_files(put(tmp_path, dict.fromkeys(names, "")))) == names


@pytest.mark.parametrize("format", ["awq", "compressed-tensors"])
@pytest.mark.slow
def test_a_dense_conversion_is_a_source_like_any_other(finished, tmp_path, out, format):
    saliq.convert(finished, tmp_path / "dense", "dense")
    bare = save_tiny(tmp_path / "bare")
    (bare / "model.safetensors").unlink()
    for file in (*(tmp_path / "dense").glob("model*"), tmp_path / "dense/config.json"):
        shutil.copy(file, bare)
    quantize(tmp_path / "dense", out, format=format)
    quantize(bare, tmp_path / "expected", format=format)
    made, expected = all_bytes(out), all_bytes(tmp_path / "expected")
    assert {path.name for path in made if made[path] != expected[path]} == {"saliq-report.json"}
    assert "quantization_config" in config_of(out)


def test_a_tokenizer_whose_class_is_in_another_repository(tmp_path):
    settings = {"auto_map": {"AutoTokenizer": ["them/own--tokenization_own.Own", None]}}
    needed = {"tokenizer_config.json": settings, "ice_text.model": "", "rwkv_vocab_v2.txt": ""}
    assert side_files(put(litter(tmp_path / "model"), needed)) == sorted(needed)


def test_an_adapters_folder(source, tmp_path, out, capsys):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    peft.get_peft_model(model, settings).save_pretrained(adapter := tmp_path / "adapter")
    put(litter(adapter), {"chat_template.jinja": "{{ messages }}"})
    quantize(source, out, effort="rtn", adapter=adapter, progress=True)
    assert_clean(out)
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert f"Left behind in {adapter}" in capsys.readouterr().err
