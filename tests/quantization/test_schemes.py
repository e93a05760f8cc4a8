"""`--scheme`, from the source to a model that runs."""

import functools
import json
import shutil
from typing import get_args

import pytest
import torch
from crashes import paging
from runs import ROWS, config_of, divergence, quantize, tensors_in, weight_bytes
from safetensors.torch import save_file
from teams import in_ranks
from tiny import save_tiny, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

import saliq
from saliq.calibration import prepare
from saliq.cli import app
from saliq.core.divergence import Comparison
from saliq.engine.runners.fused import fast_path
from saliq.layers import expanding
from saliq.layers.linear import PackedLinear, QuantizedLinear
from saliq.schemes import SchemeName

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
MIXTURE = {
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
MIXED = "nvfp4,self_attn=fp8,shared_expert=w8a8"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CASES = [
    *(("qwen2", name) for name in ("fp8-block", "nvfp4", "mxfp4", "w8a8")),
    *(slow("qwen2", name) for name in ("fp8", "nvfp4a16", "mxfp4a4", "w4afp8", "o_proj=fp8-block")),
    ("qwen2_moe", MIXED),
    *(slow("qwen2_moe", name) for name in get_args(SchemeName)),
]


def run(source, out, scheme, **options):
    return quantize(source, out, **{"scheme": scheme, "group_size": None} | options)


def model_of(family):
    return tiny_model(family, **SIZES | (MIXTURE if "moe" in family else {}))


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return functools.cache(lambda f: save_tiny(tmp_path_factory.mktemp(f), model=model_of(f)))


@pytest.fixture(scope="module")
def result_of(tmp_path_factory, source_of):
    """A folder, which no test may change, and its report."""

    @functools.cache
    def made(family, scheme):
        out = tmp_path_factory.mktemp("result")
        return out, run(source_of(family), out, scheme)

    return made


@torch.no_grad()
def logits_of(model, row=ROWS[0]):
    return model(torch.tensor([row], device=model.device)).logits[0].cpu()


def loaded(folder):
    return saliq.load(folder, torch.float32)


def edited(folder, copy, change):
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("model*", "saliq*"))
    tensors = {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


def inspected(folder, *options):
    result = CliRunner().invoke(app, ["inspect", str(folder), *options])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_the_report_measures_the_model_that_is_loaded(result_of, family, scheme):
    """So folds are exact, and the inputs are rounded alike in both."""
    (out, report), original = result_of(family, scheme), model_of(family)
    held_out = prepare(ROWS, tiny_tokenizer(), samples=8, seq_len=48, seed=0, vocab_size=264)
    model, comparison = loaded(out), Comparison()
    for row in (row for rows in held_out.held_out.values() for row in rows):
        comparison.add(logits_of(original, row), logits_of(model, row))
    assert comparison.tokens == report["held_out"]["tokens"]
    assert comparison.kl == pytest.approx(report["held_out"]["kl"], rel=0.2, abs=1e-4)
    # It is still packed. The tests of records have the sizes on a GPU.
    buffers = saliq.load(out, device="cpu").named_buffers()
    packed = sum(t.nbytes for name, t in buffers if "packed" in name)
    size = report["size"]
    assert 8 * packed / size["packed_weights"] < size["packed_bits_per_weight"] + 0.3


@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_a_device_with_kernels_runs_and_saves_the_same(result_of, monkeypatch, family, scheme):
    out, _ = result_of(family, scheme)
    plain = saliq.load(out, torch.float32, device="cpu")
    monkeypatch.setattr(expanding, "KERNEL_DEVICES", ("cpu", "cuda"))
    model = loaded(out)
    assert {type(m) for m in model.modules() if isinstance(m, QuantizedLinear)} == {PackedLinear}
    # Sums in another order tip the rounding of a few inputs.
    assert (logits_of(model) - logits_of(plain)).norm(dim=1).median() < 0.02
    held, expected = model.state_dict(), plain.state_dict()
    assert held.keys() == expected.keys()
    for key, tensor in expected.items():
        assert held[key].dtype == tensor.dtype and torch.equal(
            held[key].cpu().float(), tensor.float()
        )
    torch.testing.assert_close(logits_of(model.cpu()), logits_of(plain), atol=0.05, rtol=0)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-block"])
def test_rounded_inputs_do_not_cost_a_model_its_fast_path(result_of, scheme):
    """They would magnify the fused kernels' last bits beyond what the trial allows."""
    model = saliq.load(result_of("qwen2", scheme)[0], torch.bfloat16)
    assert fast_path(model) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe"])
@pytest.mark.parametrize("scheme", ["nvfp4a16", "mxfp4", "fp8", "w8a8", "w4afp8"])
def test_a_gpu_fuses_the_products_of_a_scheme(result_of, family, scheme):
    model = saliq.load(result_of(family, scheme)[0], torch.float16)
    model.generate(torch.tensor(ROWS[:1], device=model.device), max_new_tokens=3)
    assert fast_path(model).fused["FusedExperts" if "moe" in family else "FusedBlock"] == 2


@pytest.mark.parametrize("scheme", ["nvfp4", slow("mxfp4"), slow("w4afp8")])
def test_each_effort_comes_closer(source_of, result_of, tmp_path, scheme):
    run(source_of("qwen2"), tmp_path, scheme, effort="rtn")
    folders = tmp_path, result_of("qwen2", scheme)[0]
    plain, standard = (divergence(model_of("qwen2"), folder) for folder in folders)
    assert standard < 0.8 * plain


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["awq", "best"])
def test_the_other_efforts(source_of, tmp_path, effort):
    source = source_of("qwen2_moe")
    reports = [run(source, tmp_path / name, MIXED, effort=name) for name in ("rtn", effort)]
    assert reports[1]["held_out"]["kl"] < reports[0]["held_out"]["kl"]


def test_fused_layers_share_their_global_scales(result_of, tmp_path):
    out, _ = result_of("qwen2", "nvfp4")
    stored = tensors_in(out)
    for part in ("weight_global_scale", "input_global_scale"):
        for parent, names in (("self_attn", "q k v"), ("mlp", "gate up")):
            keys = (f"model.layers.1.{parent}.{name}_proj.{part}" for name in names.split())
            assert len({float(stored[key]) for key in keys}) == 1
    assert "WOULD FAIL" not in inspected(out) and "only on Blackwell" in inspected(out)

    key = "model.layers.1.self_attn.k_proj.weight_global_scale"
    other = edited(out, tmp_path / "other", lambda tensors: tensors[key].mul_(2))
    assert "they differ in model.layers.1.self_attn.qkv_proj" in inspected(other)


def test_schemes_mix_by_layer(result_of):
    out, report = result_of("qwen2_moe", MIXED)
    schemes = {layer["name"].split(".")[4]: layer["scheme"] for layer in report["layers"]}
    assert schemes == dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "fp8") | {
        "experts": "nvfp4",
        "shared_expert": "w8a8",
    }
    assert config_of(out)["quantization_config"]["format"] == "mixed-precision"
    found = json.loads(inspected(out, "--json"))
    assert found["schemes"] == {"nvfp4": 18, "fp8": 8, "w8a8": 6}
    assert found["engines"]["vllm"]["loads"] and not found["engines"]["transformers"]["loads"]


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen2", "nvfp4"), slow("qwen2_moe", MIXED), *(slow("qwen2", n) for n in ("mxfp4", "w8a8"))],
)
def test_resuming_changes_no_bit(source_of, result_of, out, interrupt, family, scheme):
    whole, expected = result_of(family, scheme)
    interrupt(source_of(family), out, blocks=1, scheme=scheme, group_size=None)
    with pytest.raises(saliq.OutputError, match="--scheme was"):
        run(source_of(family), out, "fp8")
    assert run(source_of(family), out, scheme)["held_out"] == expected["held_out"]
    assert weight_bytes(out) == weight_bytes(whole)


@pytest.mark.slow
def test_nor_does_paging(source_of, result_of, out):
    with paging(out):
        run(source_of("qwen2_moe"), out, MIXED)
    assert weight_bytes(out) == weight_bytes(result_of("qwen2_moe", MIXED)[0])


@pytest.mark.slow
def test_ranks_share_the_work(source_of, result_of, out):
    assert in_ranks(2, source_of("qwen2_moe"), out, scheme=MIXED, group_size=None) == [0, 0]
    folders = out, result_of("qwen2_moe", MIXED)[0]
    shared, alone = (divergence(model_of("qwen2_moe"), folder, ROWS) for folder in folders)
    assert shared == pytest.approx(alone, rel=0.2)


@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen2", "nvfp4"), slow("qwen2", "mxfp4"), slow("qwen2_moe", MIXED)]
)
def test_generate_gives_the_tokens_of_plain_passes(result_of, family, scheme):
    model, row = loaded(result_of(family, scheme)[0]), ROWS[0][:9]
    prompt = torch.tensor([row], device=model.device)
    generated = model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    for _ in range(6):
        row = [*row, int(logits_of(model, row)[-1].argmax())]
    assert generated[0].tolist() == row


@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen2", "nvfp4"), ("qwen2", "fp8-block"), slow("qwen2_moe", MIXED)]
)
def test_saving_and_converting_keep_every_tensor(result_of, tmp_path, family, scheme):
    out, _ = result_of(family, scheme)
    model = loaded(out)
    model.save_pretrained(tmp_path / "saved")
    assert saliq.convert(out, tmp_path / "copy")["format"] == "compressed-tensors"
    for name in ("saved", "copy"):
        assert torch.equal(logits_of(loaded(tmp_path / name)), logits_of(model))


@pytest.mark.slow
def test_offloaded_layers_compute_the_same(result_of, tmp_path):
    out, _ = result_of("qwen2_moe", MIXED)
    spread = saliq.load(out, torch.float32, max_memory={"cpu": 600_000}, offload_folder=tmp_path)
    assert "offloaded" in repr(spread)
    expected = logits_of(saliq.load(out, torch.float32, "cpu"))
    assert torch.equal(spread(torch.tensor(ROWS[:1])).logits[0], expected)


def test_only_dense_holds_them_too(result_of, tmp_path):
    out, _ = result_of("qwen2", "mxfp4")
    with pytest.raises(saliq.SettingsError, match="awq cannot hold mxfp4"):
        saliq.convert(out, tmp_path / "awq", "awq")
    saliq.convert(out, tmp_path / "dense", "dense", dtype="float32")
    dense = type(model_of("qwen2")).from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(logits_of(dense), logits_of(loaded(out)), atol=1e-4, rtol=0)


def test_eval_and_report_take_fp8(source_of, result_of, tmp_path):
    out, _ = result_of("qwen2", "fp8-block")
    assert 0 < saliq.evaluate(out, source_of("qwen2"), windows=1, length=32).kl < 0.02
    page = tmp_path / "page.html"
    assert CliRunner().invoke(app, ["report", str(out), "-o", str(page)]).exit_code == 0
    assert "fp8-block" in page.read_text() and "14 layers in fp8-block" in inspected(out)


LAYER = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("nvfp4", lambda t: t.pop(f"{LAYER}.input_global_scale"), "input_global_scale is missing"),
        ("nvfp4", lambda t: t[f"{LAYER}.weight_global_scale"].zero_(), "global_scale is 0"),
        ("mxfp4", lambda t: t[f"{LAYER}.weight_scale"].fill_(255), "not finite"),
        ("fp8-block", lambda t: t[f"{LAYER}.weight"].view(torch.uint8)[3].fill_(255), "NaN"),
        ("fp8-block", lambda t: t.pop(f"{LAYER}.weight_scale"), "weight_scale is missing"),
        ("w8a8", lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(3, 1)}), "w8a8 calls for"),
    ],
)
def test_damage_is_refused(result_of, tmp_path, scheme, change, message):
    damaged = edited(result_of("qwen2", scheme)[0], tmp_path / "damaged", change)
    with pytest.raises(saliq.ModelError, match=message):
        loaded(damaged)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("fp6", {}, "must be one of int2, .*, fp8, "),
        (4, {}, "takes a name"),
        ("mlp=int3", {}, "that no pattern matches"),
        ({"attention": "fp8"}, {}, "'attention' matches no linear"),
        ("nvfp4,v_proj=fp8", {}, "layers that read one input"),
        ("fp8", {"bits": 8}, "Leave --bits out"),
        ("nvfp4", {"group_size": 32}, "has the group size 16"),
        ("nvfp4", {"symmetric": False}, "no zero points"),
        ("nvfp4", {"target_bits": 5}, "for integer weights"),
        ("nvfp4", {"format": "gptq"}, "gptq cannot hold nvfp4"),
    ],
)
def test_refusals(source_of, out, scheme, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        run(source_of("qwen2"), out, scheme, **options)
    assert not out.exists()


def test_layers_that_fill_no_block_stay_float_together(tmp_path):
    source = save_tiny(tmp_path / "source", **SIZES | {"num_key_value_heads": 2})
    found = json.loads(inspected(source, "--scheme", "fp8-block", "--json"))
    floats = {name.rpartition(".")[2] for name in found["float_layers"]}
    assert floats == {"q_proj", "k_proj", "v_proj", "lm_head"}
    assert found["schemes"] == {"fp8-block": 8}


def test_the_mlp_is_padded_for_several_gpus(tmp_path):
    source = save_tiny(tmp_path / "source", **SIZES | {"intermediate_size": 96})
    shown = inspected(source, "--scheme", "mxfp4", "--tensor-parallel", "2")
    assert "from 96 to 128" in shown and "degrees: 1, 2" in shown
