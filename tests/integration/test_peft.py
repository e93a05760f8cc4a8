"""LoRA on a quantized model."""

import shutil

import pytest
import torch
import transformers
from runtime.checkpoints import (
    IDS,
    assert_same_output,
    edit_json,
    read_tensors,
    save_packed,
    write_tensors,
)
from runtime.test_experts import save_packed_experts
from tiny import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

import saliq.transformers
from saliq.core.errors import ModelError
from saliq.core.names import SCALES_FILE
from saliq.core.stored_scales import LayerScales, read_scales
from saliq.layers.linear import PackedLinear

peft = pytest.importorskip("peft")


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def with_lora(model, targets="all-linear", **options):
    """Random rather than zero at first, and the same for any model of the same shape."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **settings))


def count_packed(model):
    return sum(isinstance(module, PackedLinear) for module in model.modules())


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def train(model, steps=3):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    losses = []
    for _ in range(steps):
        ids = IDS.to(model.device)
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("loader", [load, lambda folder: saliq.load(folder, "float32", "cpu")])
def test_training_follows_the_dense_model(tmp_path, family, loader):
    dense = with_lora(save_packed(tmp_path, tiny_model(family)))
    model = with_lora(peft.prepare_model_for_kbit_training(loader(tmp_path)))
    losses = train(model)
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(train(dense), 1e-4)
    assert count_packed(model) == (8 if family == "gpt2" else 14)


def test_training_and_merging_at_other_widths(tmp_path):
    options = {"effort": "rtn", "bits": 3, "head_bits": 8, "progress": False}
    saliq.quantize(save_tiny(tmp_path / "source"), tmp_path / "packed", **options)
    saliq.convert(tmp_path / "packed", tmp_path / "dense", "dense", dtype="float32")
    model, dense = (with_lora(load(tmp_path / name), ["q_proj"]) for name in ("packed", "dense"))
    assert train(model) == pytest.approx(train(dense), 1e-4)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert count_packed(merged) == 13
    assert_same_output(merged, dense, 1e-3)


@pytest.mark.slow
def test_the_trainer_with_checkpointed_gradients(tmp_path):
    save_packed(tmp_path / "model")
    model = with_lora(load(tmp_path / "model"))
    before = model(IDS, labels=IDS).loss
    settings = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=0.01, gradient_checkpointing=True, use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, settings, train_dataset=rows).train()
    assert model.eval()(IDS, labels=IDS).loss < before
    again = peft.PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "run/checkpoint-2")
    assert_same_output(again, model)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize(
    ("targets", "options", "merging", "loading", "left"),
    [
        (["q_proj", "v_proj"], {}, {}, {}, 10),
        (["q_proj"], {"use_dora": True}, {}, {}, 12),
        (["q_proj"], {}, {}, {"device_map": {"": "disk"}}, 12),
        ("all-linear", {}, {"safe_merge": True}, {}, 0),
    ],
)
def test_merging_is_exact_and_can_be_saved(tmp_path, targets, options, merging, loading, left):
    save_packed(tmp_path / "in", tiny_model("qwen2"))
    model = with_lora(load(tmp_path / "in", **loading), targets, **options)
    expected = logits(model)
    merged = model.merge_and_unload(**merging)
    merged.save_pretrained(tmp_path / "out")
    for each in (merged, load(tmp_path / "out")):
        assert count_packed(each) == left
        torch.testing.assert_close(logits(each), expected, atol=1e-4, rtol=1e-4)


def test_unmerging_and_an_activations_divisor(tmp_path):
    save_packed(tmp_path / "in", tiny_model("starcoder2"))
    divisor = {"model.layers.0.mlp.act.scales": torch.linspace(0.5, 2, 128)}
    write_tensors(tmp_path / "in", read_tensors(tmp_path / "in") | divisor)
    model = with_lora(load(tmp_path / "in"))
    expected = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    model.merge_and_unload().save_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(load(tmp_path / "out")), expected, atol=1e-4, rtol=1e-4)


def test_gradients_cross_packed_experts(tmp_path):
    dense = with_lora(save_packed_experts(tmp_path, "mixtral"), ["q_proj"])
    assert train(with_lora(load(tmp_path), ["q_proj"])) == pytest.approx(train(dense), 1e-3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    original = save_tiny(folder / "original", "qwen2")
    saliq.quantize(
        original, folder / "result", group_size=32, samples=4, seq_len=32, progress=False
    )
    return original, folder / "result"


def in_the_originals_terms(original, result):
    """The original, with the rounding errors of `result` and none of its scales."""
    model, quantized, scales = load(original), load(result), read_scales(result)
    for name, layer in quantized.named_modules():
        if isinstance(layer, PackedLinear):
            found, weight = scales.get(name, LayerScales()), layer.weight + 0
            if found.input_scale is not None:
                weight /= found.input_scale
            if found.output_scale is not None:
                weight *= found.output_scale[:, None]
            model.get_submodule(name).weight.data = weight
    assert_same_output(quantized, model, 1e-3)
    return model


def by_peft(model, adapter):
    return peft.PeftModel.from_pretrained(model, adapter)


def by_transformers(model, adapter):
    model.load_adapter(str(adapter))
    return model


@pytest.mark.parametrize(
    ("attach", "options"),
    [(by_peft, {}), (by_peft, {"use_dora": True}), (by_transformers, {})],
)
def test_an_adapter_of_the_original_applies_through_the_scales(tmp_path, pair, attach, options):
    with_lora(load(pair[0]), **options).save_pretrained(tmp_path / "first")
    expected = by_peft(in_the_originals_terms(*pair), tmp_path / "first")
    model = attach(load(pair[1]), tmp_path / "first")
    assert_same_output(model, expected, 2e-3)

    # Saved again, it belongs to the quantized model, and is not scaled twice.
    model.save_pretrained(tmp_path / "second")
    assert_same_output(attach(load(pair[1]), tmp_path / "second"), expected, 2e-3)


def test_an_adapter_whose_base_is_not_at_hand(tmp_path, pair, caplog):
    with_lora(load(pair[0])).save_pretrained(tmp_path)
    expected = by_peft(load(pair[1]), tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/elsewhere/model")
    assert_same_output(by_peft(load(pair[1]), tmp_path), expected)
    assert "taken to be the original" in caplog.text
    unscaled = saliq.transformers.load_adapter(load(pair[1]), tmp_path, trained_on="quantized")
    assert (logits(unscaled) - logits(expected)).abs().max() > 0.05


def test_what_cannot_be_carried_over_is_said(tmp_path, pair, caplog):
    with_lora(load(pair[0]), modules_to_save=["input_layernorm"]).save_pretrained(tmp_path / "a")
    with pytest.raises(ModelError, match=r"replaces model\.layers\.0\.input_layernorm"):
        by_peft(load(pair[1]), tmp_path / "a")
    (shutil.copytree(pair[1], tmp_path / "theirs") / SCALES_FILE).unlink()
    by_peft(load(tmp_path / "theirs"), tmp_path / "a")
    assert "does not record the channel scales" in caplog.text


@pytest.mark.gpu
def test_training_and_merging_on_a_gpu(tmp_path):
    dense = with_lora(save_packed(tmp_path))
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float16")).cuda()
    assert train(model) == pytest.approx(train(dense), 0.01)
    assert_same_output(model.merge_and_unload(), dense, 0.1)
