"""Tensors that a result holds under another key than the source's, or in another file."""

import shutil

import pytest
import torch
import transformers
from mock_hub import NAME, mock_hub
from runs import edit_tensors, quantize, tensors_in
from safetensors.torch import save_file
from shipping import update_json
from tiny import save_tiny

import saliq
from census.configs import tiny_config
from census.specimens import build, random_text

HEAD = "lm_head.weight"


def save_tied(folder, family):
    """Returns the key of the embeddings, and the head's."""
    if family == "gemma3":
        build(transformers.AutoModelForImageTextToText, tiny_config(family)).save_pretrained(folder)
    else:
        save_tiny(folder, family, tie_word_embeddings=True)
    (key,) = (
        key for key in tensors_in(folder) if key.endswith(("embed_tokens.weight", "wte.weight"))
    )
    return key, "language_model." * (family == "gemma3") + HEAD


@pytest.mark.parametrize(
    ("family", "both"), [("llama", False), ("llama", True), ("gpt2", False), ("gemma3", False)]
)
def test_a_tied_table_is_stored_once_as_the_embeddings(tmp_path, family, both):
    key, head = save_tied(source := tmp_path / "source", family)
    table = tensors_in(source)[key].clone()
    edit_tensors(source, lambda t: t.update({head: t[key].clone() if both else t.pop(key)}))
    quantize(source, tmp_path / "out", effort="rtn", calib=random_text(10, seed=1).tolist())
    found = tensors_in(tmp_path / "out")
    assert head not in found and torch.equal(found[key], table)


@pytest.mark.parametrize("format", ["awq", "compressed-tensors", "dense"])
def test_a_conversion_moves_a_tied_table_to_the_embeddings(tmp_path, format):
    key, _ = save_tied(tmp_path / "source", "llama")
    quantize(tmp_path / "source", result := tmp_path / "result", effort="rtn")
    tensors = {name: tensor.clone() for name, tensor in tensors_in(result).items()}
    for file in result.glob("model*.safetensors*"):
        file.unlink()
    (result / "saliq-report.json").unlink()
    tensors[HEAD] = tensors.pop(key)
    save_file(tensors, result / "model.safetensors")
    saliq.convert(result, tmp_path / "out", format)
    found = tensors_in(tmp_path / "out")
    assert HEAD not in found and torch.equal(found[key].float(), tensors[HEAD])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_draft_outside_the_index_does_not_make_another_job(tmp_path, monkeypatch, streamed):
    plain = save_tiny(tmp_path / "plain")
    drafted = shutil.copytree(plain, tmp_path / "drafted")
    save_file({"mtp.fc.weight": torch.rand(64, 128)}, drafted / "mtp.safetensors")
    fingerprints = []
    for source in (plain, drafted):
        with mock_hub(source, tmp_path / f"cache-{source.name}", monkeypatch):
            out = tmp_path / f"out-{source.name}"
            report = quantize(NAME, out, effort="rtn", stream_source=streamed)
        fingerprints.append(report["fingerprints"])
    assert "mtp.fc.weight" in tensors_in(out)
    assert fingerprints[0] == fingerprints[1]


def test_a_conversion_keeps_the_file_of_a_draft_with_names_of_its_own(tmp_path):
    update_json(save_tiny(tmp_path / "source") / "config.json", mtp_config={"layers": 1})
    file = tmp_path / "source/mtp.safetensors"
    save_file({"layers.0.q_proj.weight": torch.rand(8, 8)}, file)
    quantize(file.parent, tmp_path / "result", effort="rtn")
    saliq.convert(tmp_path / "result", tmp_path / "out", "compressed-tensors")
    assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()
