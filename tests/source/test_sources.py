"""Sources in the forms in which they are shipped."""

import json
import shutil

import pytest
import torch
import transformers
from runs import ROWS, config_of, quantize, tensors_in, weight_bytes
from shipping import update_json
from tiny import save_tiny, tiny_model

import saliq
from saliq.checkpoint.config import impossible_value
from saliq.hf.config import read_config
from saliq.hf.tokenizer import read_tokenizer


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    quantize(save_tiny(root / "source", tie_word_embeddings=True), root / "out", effort="awq")
    return root


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean / "source", tmp_path / "source")


def pickle_in_shards(folder, count, **options):
    """As transformers 4 did: tied tensors twice. Some are views that begin inside a storage."""
    tensors = list(tiny_model(tie_word_embeddings=True).state_dict().items())
    (folder / "model.safetensors").unlink()
    places = {}
    for index in range(count):
        name = "pytorch_model.bin" if count == 1 else f"pytorch_model-{index}-of-{count}.bin"
        shard = {
            k: torch.stack([t, t], -1)[..., 1] if "mlp" in k else t
            for k, t in tensors[index::count]
        }
        torch.save(shard, folder / name, **options)
        places |= dict.fromkeys(shard, name)
    if count > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(("shards", "is_zip"), [(1, True), (3, True), (2, False)])
def test_pickles_give_the_same_result(clean, source, tmp_path, shards, is_zip):
    pickle_in_shards(source, shards, _use_new_zipfile_serialization=is_zip)
    quantize(source, tmp_path / "out", effort="awq")
    assert weight_bytes(tmp_path / "out") == weight_bytes(clean / "out")
    assert not list((tmp_path / "out").glob("pytorch_model*"))


def test_a_pickle_that_cannot_be_mapped_is_not_read_again_for_each_tensor(
    source, tmp_path, monkeypatch
):
    pickle_in_shards(source, 1, _use_new_zipfile_serialization=False)
    loads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *a, **k: loads.append(a) or load(*a, **k))
    quantize(source, tmp_path / "out", effort="rtn")
    assert len(loads) == 2  # Listed, then kept.


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(clean, tmp_path, encoding):
    source = save_tiny(tmp_path / "source", tie_word_embeddings=True, shard_size="100KB")
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    out = tmp_path / "out"
    quantize(source, out, effort="awq")
    assert weight_bytes(out) == weight_bytes(clean / "out")
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    chat = [{"role": "user", "content": "Grüße"}]
    tokenizers = read_tokenizer(out), read_tokenizer(clean / "out")
    assert tokenizers[0].apply_chat_template(chat) == tokenizers[1].apply_chat_template(chat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "auto", "head"),
    [
        ("llama", "AutoModelForSequenceClassification", "score"),
        ("gpt2", "AutoModelForSequenceClassification", "score"),
        ("qwen2", "AutoModelForTokenClassification", "score"),
        ("llama", "AutoModelForQuestionAnswering", "qa_outputs"),
        ("llama", "AutoModel", None),
        ("gpt2", "AutoModel", None),
    ],
)
def test_the_class_is_kept_and_its_head_stays_float(tmp_path, family, auto, head):
    model = tiny_model(family, auto=getattr(transformers, auto))
    source, ids = save_tiny(tmp_path / "source", model=model), torch.tensor(ROWS)
    errors = {}
    for effort in ("rtn", "standard"):
        quantize(source, out := tmp_path / effort, effort=effort)
        loaded = saliq.load(out, dtype=torch.float32, device="cpu")
        with torch.no_grad():
            states = [m.base_model(ids).last_hidden_state for m in (model, loaded)]
            errors[effort] = (states[0] - states[1]).norm() / states[0].norm()
            assert loaded(ids)[0].shape == model(ids)[0].shape
    assert errors["standard"] < errors["rtn"] < 0.5
    assert type(loaded) is type(model)
    assert config_of(out)["architectures"] == [type(model).__name__]
    if head:
        assert torch.equal(tensors_in(out)[f"{head}.weight"], model.get_submodule(head).weight)
        assert head in config_of(out)["quantization_config"]["modules_to_not_convert"]


def test_the_later_stages_of_an_embedding_model_are_kept(tmp_path):
    source = save_tiny(tmp_path / "source", auto=transformers.AutoModel)
    (source / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    for stage in ("2_Dense", "checkpoint-500"):
        (source / stage).mkdir()
        (source / stage / "model.safetensors").write_bytes(b"weights")
    quantize(source, tmp_path / "out", effort="rtn")
    assert (tmp_path / "out/2_Dense/model.safetensors").read_bytes() == b"weights"
    assert not (tmp_path / "out/checkpoint-500").exists()


OWN_CODE = """
from transformers import LlamaConfig, LlamaModel

class RewardConfig(LlamaConfig):
    model_type = "reward"

class RewardForScoring(LlamaModel):
    config_class = RewardConfig
"""


def test_remote_code_names_its_own_class(tmp_path):
    source = save_tiny(tmp_path / "source", auto=transformers.AutoModel)
    (source / "reward.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "reward.RewardConfig", "AutoModel": "reward.RewardForScoring"}
    update_json(
        source / "config.json",
        model_type="reward",
        architectures=["RewardForScoring"],
        auto_map=classes,
    )
    report = quantize(source, tmp_path / "out", effort="rtn", trust_remote_code=True)
    assert report["source"]["architecture"] == "RewardForScoring"


def test_a_config_gets_the_class_that_transformers_gives_it(tmp_path):
    stored = {"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert type(read_config(tmp_path)) is type(transformers.AutoConfig.from_pretrained(tmp_path))


@pytest.mark.parametrize("family", ["llama", "mamba", "gpt2", "deepseek_v3", "gemma3", "llava"])
def test_ordinary_configs_pass_the_checks(family):
    assert impossible_value(transformers.AutoConfig.for_model(family).to_dict()) is None
