"""Experts that the model multiplies all at once, as Llama 4 does."""

import pytest
import torch
from conversion.samples import edit_tensors
from runs import quantize
from runtime.checkpoints import read_tensors
from tiny import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

import saliq
from saliq.core.files import read_json
from saliq.core.names import STOP_KEY
from saliq.hf.batched_experts import batched_experts
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe
from saliq.runtime.stored import dequantize
from saliq.source.model import Source

EXPERTS = "model.layers.0.feed_forward.experts"
SETTINGS = {"num_local_experts": 3, "num_experts_per_tok": 1, "intermediate_size_mlp": 128}
IDS = torch.arange(8, 48)[None]


def llama_4(**changes):
    return tiny_model("llama4_text", **SETTINGS | changes)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def loaded(folder):
    return saliq.load(folder, torch.float32, "cpu")


def loads(folder):
    return {
        name: each["loads"] for name, each in inspect(folder, Recipe(), False)["engines"].items()
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama4") / "source", model=llama_4())


@pytest.fixture(scope="module")
def result(source):
    quantize(source, source.parent / "result")
    return source.parent / "result"


def test_every_expert_is_packed_for_both_engines(result):
    keys = read_tensors(result).keys()
    for role in "gate_proj", "up_proj", "down_proj":
        assert {f"{EXPERTS}.{index}.{role}.weight_packed" for index in range(3)} <= keys
    assert not any(key.endswith(("zero_point", "gate_up_proj")) for key in keys)
    assert loads(result) == {"vllm": True, "transformers": True}


def test_experts_that_stay_float_compute_what_the_stacks_do(source, tmp_path):
    quantize(source, tmp_path / "out", effort="rtn", bits=8, skip="experts")
    expected = logits(AutoModelForCausalLM.from_pretrained(source))
    errors = (logits(loaded(tmp_path / "out")) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.02  # Rounding tips a router's choice now and then.
    saliq.convert(tmp_path / "out", tmp_path / "dense", "dense")
    key = f"{EXPERTS}.gate_up_proj"
    assert torch.equal(read_tensors(tmp_path / "dense")[key], read_tensors(source)[key])


def test_a_dense_copy_has_the_stacks_that_transformers_reads(result, tmp_path):
    saliq.convert(result, tmp_path / "dense", "dense", dtype="float32")
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(logits(model), logits(loaded(result)), atol=1e-3, rtol=1e-3)


def test_a_loaded_model_saves_itself_for_both_engines(result, tmp_path):
    (model := loaded(result)).save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(loaded(tmp_path / "saved")), logits(model))
    assert loads(tmp_path / "saved") == {"vllm": True, "transformers": True}


def test_dequantizing_gives_back_the_models_own_module(result):
    expected = logits(model := loaded(result))
    dequantize(model)
    assert type(model.get_submodule(EXPERTS)).__name__ == "Llama4TextExperts"
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("step", [1, 3], ids=["experts", "no experts"])
@pytest.mark.parametrize("options", [{"format": "awq"}, {"format": "gptq"}, {"symmetric": False}])
def test_what_vllm_would_misread_is_refused(tmp_path, step, options):
    source = save_tiny(tmp_path / "source", model=llama_4(interleave_moe_layer_step=step))
    with pytest.raises(saliq.SettingsError, match="reorders this model's q_proj"):
        quantize(source, tmp_path / "out", **options)


def test_transformers_is_stopped_where_it_would_make_up_the_experts(source, tmp_path):
    quantize(source, tmp_path / "out", effort="rtn", format="awq", skip="self_attn")
    assert loads(tmp_path / "out") == {"vllm": True, "transformers": False}
    assert "one by one" in read_json(tmp_path / "out" / "config.json")[STOP_KEY]


def test_a_stack_with_another_number_of_experts_is_refused(tmp_path):
    source = save_tiny(tmp_path / "source", model=llama_4())
    stack = read_tensors(source)[key := f"{EXPERTS}.down_proj"]
    edit_tensors(source, {key: torch.cat([stack, stack])})
    with pytest.raises(saliq.ModelError, match="calls for a stack of 3 experts"):
        Source(source, trust_remote_code=False)


def test_a_module_is_judged_by_what_it_computes():
    model = llama_4()
    assert EXPERTS in batched_experts(model)
    module = model.get_submodule(EXPERTS)

    class Clamped(type(module)):
        def forward(self, inputs):
            return super().forward(inputs).clamp(max=0.1)

    module.__class__ = Clamped
    assert EXPERTS not in batched_experts(model)
