"""`--rotate` changes every weight that touches the residual stream, and nothing that comes out."""

import json
import shutil

import pytest
import torch
import transformers
from crashes import Stored
from runs import ROWS, config_of, divergence, edit_tensors, quantize, tensors_in, weight_bytes
from safetensors.torch import save_file
from teams import in_ranks
from tiny import save_tiny, tiny_model
from tiny_vila import save_tiny_vila
from tiny_vlm import save_tiny_vlm
from toy_model import save_toy
from transformers import AutoModelForCausalLM

import saliq
import saliq.transformers
from saliq.core.rotation import Rotation
from saliq.core.stored_scales import read_rotation_seed
from saliq.quantization.opening import open_source
from saliq.recipe.settings import Recipe
from saliq.source.rotation import residual
from saliq.vision.drawn import drawn_picture
from saliq.vision.viewers import open_viewer

IDS = torch.tensor(ROWS[:2]) % 256
TIED = {"tie_word_embeddings": True}
# Square experts: only the loading rules can tell which stored axis is the stream's.
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def rotated(folder, adapter=None, **settings):
    return open_source(folder, Recipe(rotate=True, **settings), True, adapter)


def as_floats(source, folder, auto=AutoModelForCausalLM):
    """The rotated model before any rounding, as transformers loads it."""
    shutil.copytree(source.folder, folder)
    save_file(source.checkpoint.read(source.checkpoint.tensors), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(source.stored_config))
    return auto.from_pretrained(folder, trust_remote_code=True)


@torch.no_grad()
def assert_same_function(original, turned, **inputs):
    before, after = (m(**inputs or {"input_ids": IDS}).logits for m in (original, turned))
    assert (after - before).norm() < 1e-4 * before.norm()
    tables = [m.get_input_embeddings().weight for m in (original, turned)]
    assert torch.cosine_similarity(*tables).abs().mean() < 0.3


@pytest.mark.parametrize("width", [64, 96, 576, 71])
def test_the_matrix(width):
    rotation = Rotation(width, seed=0)
    matrix = rotation.turned(torch.eye(width))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width))
    torch.testing.assert_close(matrix.sum(0), torch.ones(width))
    torch.testing.assert_close(rotation.turned_back(matrix), torch.eye(width))
    assert matrix.abs().max() < 4.5 / width**0.5
    assert not torch.allclose(matrix, Rotation(width, seed=1).turned(torch.eye(width)), atol=0.01)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", TIED | {"attention_bias": True, "mlp_bias": True}),
        ("gpt2", {}),  # LayerNorm, a table of positions, and transposed linears
        ("gemma", {"head_dim": 16}),  # gains of `1 + weight`
        ("qwen2_moe", MIXTURE | {"shared_expert_intermediate_size": 64}),
        ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, "intermediate_size": 64}),
    ],
)
def test_the_logits_stay(tmp_path, family, sizes):
    model = tiny_model(family, **sizes)
    source, _ = rotated(save_tiny(tmp_path / "source", model=model))
    assert_same_function(model, as_floats(source, tmp_path / "floats"))


def test_listed_experts_that_the_trial_missed(tmp_path):
    model = save_toy(tmp_path / "source", experts=16, chosen=1, oddity="own head")
    assert_same_function(model, as_floats(rotated(tmp_path / "source")[0], tmp_path / "floats"))


def test_pictures(tmp_path):
    folder, auto = save_tiny_vlm(tmp_path / "source"), transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(folder)
    inputs = open_viewer(folder).encode_raw([drawn_picture(1), "What is it?"]).inputs(model)
    assert_same_function(model, as_floats(rotated(folder)[0], tmp_path / "floats", auto), **inputs)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).unlink()
    with pytest.raises(saliq.ModelError, match="must be tried on a picture"):
        rotated(folder)


def test_with_an_adapter_and_padding(tmp_path):
    peft = pytest.importorskip("peft")
    folder = save_tiny(tmp_path / "source", intermediate_size=96, **TIED)
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(intermediate_size=96, **TIED), settings)
    model.save_pretrained(tmp_path / "adapter")
    source, _ = rotated(folder, tmp_path / "adapter", tensor_parallel=2, group_size=32)
    assert source.config.intermediate_size == 128
    assert_same_function(model, as_floats(source, tmp_path / "floats"))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gemma2", {"head_dim": 16}, "post_attention_layernorm act on the residual stream"),
        ("llama", {"auto": transformers.AutoModel}, "it has no head"),
    ],
)
def test_refusals(tmp_path, family, options, reason):
    with pytest.raises(saliq.ModelError, match=reason):
        quantize(save_tiny(tmp_path / "source", family, **options), tmp_path / "out", rotate=True)
    assert not (tmp_path / "out").exists()


def test_a_head_that_the_code_ties(tmp_path):
    save_toy(tmp_path / "source")
    with pytest.raises(saliq.ModelError, match="the output of the model would change"):
        rotated(tmp_path / "source")


def test_those_who_need_the_hidden_states(tmp_path):
    (save_tiny(tmp_path / "encoder") / "modules.json").write_text("[]")
    with pytest.raises(saliq.ModelError, match="sentence-transformers"):
        rotated(tmp_path / "encoder")
    save_tiny_vila(tmp_path / "vila")
    with pytest.raises(saliq.ModelError, match="projector of a VILA"):
        quantize(tmp_path / "vila", tmp_path / "out", rotate=True)


def test_a_bias_where_the_gain_is_zero(tmp_path):
    folder = save_tiny(tmp_path, "gpt2")
    edit_tensors(folder, lambda tensors: tensors["transformer.h.1.ln_2.weight"][:1].zero_())
    with pytest.raises(saliq.ModelError, match=r"ln_2\.bias is too large"):
        rotated(folder)


def test_the_proof_finds_a_forgotten_reader(tmp_path, monkeypatch):
    real = residual.ResidualTrace.roles

    def roles(trace):
        del (found := real(trace)).readers["model.layers.1.self_attn.k_proj"]
        return found

    monkeypatch.setattr(residual.ResidualTrace, "roles", roles)
    with pytest.raises(saliq.ModelError, match=r"output of model\.layers\.1 would change"):
        rotated(save_tiny(tmp_path))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("rotation")
    source = save_tiny(root / "source", dtype=torch.bfloat16, **TIED)
    quantize(source, root / "out", rotate=True, seed=3)
    return source, root / "out"


def test_the_result(job):
    folder, out = job
    source, plan = rotated(folder, skip="k_proj")
    dtypes = {key.split(".")[-2]: i.dtype for key, i in source.checkpoint.tensors.items()}
    assert (dtypes["q_proj"], dtypes["k_proj"]) == (torch.float32, torch.bfloat16)
    assert any("unties the head, which adds 33.0 KiB" in note for note in plan.notes)

    tensors = tensors_in(out)
    assert tensors["lm_head.weight"].dtype == torch.bfloat16
    assert not config_of(out)["tie_word_embeddings"] and read_rotation_seed(out) == 3
    scores = saliq.evaluate(out, folder, windows=1, length=64, device="cpu")
    assert 0 < scores.kl < 0.02


@pytest.mark.slow
def test_resuming_and_ranks(job, tmp_path):
    source, whole = job
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", rotate=True, seed=3, on_block=Stored(after=1))
    shutil.copytree(tmp_path / "out", tmp_path / "team")
    with pytest.raises(saliq.OutputError, match="--rotate was true"):
        quantize(source, tmp_path / "out", seed=3)
    quantize(source, tmp_path / "out", rotate=True, seed=3)
    assert weight_bytes(tmp_path / "out") == weight_bytes(whole)

    assert in_ranks(2, source, tmp_path / "team", rotate=True, seed=3) == [0, 0]
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = divergence(original, whole)
    assert divergence(original, tmp_path / "team") == pytest.approx(expected, rel=0.2)


def test_only_its_own_adapters_fit(job, tmp_path):
    peft = pytest.importorskip("peft")
    source, out = job
    quantize(source, tmp_path / "plain", effort="rtn")
    for name, base in {"original": source, "other": tmp_path / "plain", "own": out}.items():
        model = AutoModelForCausalLM.from_pretrained(base)
        peft.get_peft_model(model, peft.LoraConfig(r=2)).save_pretrained(tmp_path / name)
    for name, reason in {"original": "made with --rotate", "other": "the same --rotate"}.items():
        with pytest.raises(saliq.ModelError, match=reason):
            peft.PeftModel.from_pretrained(saliq.load(out, device="cpu"), tmp_path / name)
    assert peft.PeftModel.from_pretrained(saliq.load(out, device="cpu"), tmp_path / "own")
