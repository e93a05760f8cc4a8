"""GGUF files that come alone, sound and damaged. tests/consumers has llama.cpp's own."""

import random
import struct

import gguf
import pytest
import torch
import transformers
from conversion.samples import quantized
from gguf_models import MODELS, save_model
from runs import ROWS
from runtime.checkpoints import save_packed
from tiny import tiny_model

import saliq
from saliq.runtime.loading import SavedModel

QUICK = ("llama 3", "gemma3", "phi4-mini", "glm4_moe")


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([ROWS[0] * 3])).logits[0]


def loaded(path, **options):
    return saliq.load(path, torch.float32, "cpu", **options)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_a_file_alone_is_the_model_that_was_written(tmp_path, name):
    # Without zero points, nothing is rounded on the way.
    folder = quantized(tmp_path / "a", save_model(tmp_path / "float", name), symmetric=True)
    saliq.convert(folder, file := tmp_path / "x.gguf")
    saliq.convert(file, tmp_path / "dense", "dense", dtype="float32")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    expected = logits_of(loaded(folder))
    for model in (loaded(file), loaded(file, model=tmp_path / "float"), dense):
        # The CPU's kernels round inputs to 8 bits.
        assert (logits_of(model) - expected).abs().median() < 0.01 * expected.std()
    torch.testing.assert_close(logits_of(dense), logits_of(loaded(file)), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    save_packed(folder := tmp_path_factory.mktemp("source"))
    saliq.convert(folder, file := tmp_path_factory.mktemp("alone") / "x.gguf")
    return file


def test_its_layers_stay_the_files_bytes(file, tmp_path):
    model = loaded(file)
    stored = sum(t.n_bytes for t in gguf.GGUFReader(file).tensors if t.name.startswith("blk."))
    blocks = model.model.layers
    assert sum(t.nbytes for t in (*blocks.parameters(), *blocks.buffers())) == stored
    expected = logits_of(model)
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits_of(model), expected)
    with pytest.raises(saliq.SettingsError, match="saliq convert"):
        model.save_pretrained(tmp_path)


def test_a_folder_stands_for_its_one_file_whatever_config_lies_there(file, tmp_path):
    (tmp_path / "Otter-Q4.GGUF").write_bytes(file.read_bytes())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert torch.equal(logits_of(loaded(tmp_path)), logits_of(loaded(file)))
    (tmp_path / "Otter-Q8.gguf").write_bytes(file.read_bytes())
    with pytest.raises(saliq.ModelError, match="several GGUF files"):
        loaded(tmp_path)


def test_another_models_folder_is_refused(file, tmp_path):
    tiny_model("qwen2").config.save_pretrained(tmp_path / "qwen")
    with pytest.raises(saliq.ModelError, match="holds a 'llama' model"):
        loaded(file, model=tmp_path / "qwen")
    for blocks, message in ((1, "has no place"), (3, "is missing")):
        tiny_model(num_hidden_layers=blocks).config.save_pretrained(tmp_path / "llama")
        with pytest.raises(saliq.ModelError, match=message):
            loaded(file, model=tmp_path / "llama")


def after(content, key, skipped, value):
    at = content.index(key.encode()) + len(key) + skipped
    return content[:at] + value + content[at + len(value) :]


def with_nan(content, file):
    tensor = next(t for t in gguf.GGUFReader(file).tensors if "ffn_up" in t.name)
    return content[: tensor.data_offset] + b"\xff\x7f" + content[tensor.data_offset + 2 :]


DAMAGE = {
    "empty": (lambda c, _: b"", "no sound GGUF"),
    "a pointer": (lambda c, _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "no tensors' end": (lambda c, _: c[:-100], "cut short, at"),
    "no header's end": (lambda c, _: c[:900], "header is cut short"),
    "big-endian": (lambda c, _: c[:4] + struct.pack(">I", 3) + c[8:], "little-endian"),
    "endless": (lambda c, _: after(c, "ggml.tokens", 8, struct.pack("<Q", 1 << 60)), "the limit"),
    "a million blocks": (lambda c, _: after(c, "block_count", 4, b"\0\0\x10\0"), "more blocks"),
    "another width": (lambda c, _: after(c, "forward_length", 4, b"\x40"), "has the shape"),
    "new architecture": (lambda c, _: c.replace(b"llama", b"otter"), "architecture 'otter'"),
    "new setting": (lambda c, _: c.replace(b"vocab_size", b"otter_size"), "setting otter_size"),
    "new splitting": (lambda c, _: c.replace(b"gpt-2", b"otter"), "'otter'. Name the model"),
    "a lost key": (lambda c, _: c.replace(b"ggml.merges", b"ggml.otters"), "lacks 'merges'"),
    "not a number": (with_nan, "NaN"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(file, tmp_path, name):
    damage, message = DAMAGE[name]
    (copy := tmp_path / "x.gguf").write_bytes(damage(file.read_bytes(), file))
    with pytest.raises(saliq.ModelError, match=message):
        loaded(copy)


@pytest.mark.slow
def test_no_byte_of_the_header_gives_another_error_than_ours(file, tmp_path):
    content, chance, refused = file.read_bytes(), random.Random(0), 0
    end = gguf.GGUFReader(file).data_offset
    # Between these lies the vocabulary.
    for place in chance.sample([*range(1400), *range(end - 1500, end)], 300):
        changed = bytearray(content)
        changed[place] ^= 0x44
        (copy := tmp_path / "x.gguf").write_bytes(changed)
        try:
            SavedModel(copy).tokenizer()
        except saliq.ModelError:
            refused += 1
    assert refused > 100
