"""`--scheme q4_k_m` and its kin, from the source to a file that runs."""

import shutil

import gguf
import pytest
import torch
from crashes import Stored, paging
from gguf_models import WIDE, quantize_mix, save_model, save_viewer
from runs import held_out_kl
from teams import in_ranks
from tiny import save_tiny, tiny_model
from typer.testing import CliRunner

import saliq
from saliq.cli import app
from saliq.evaluation import evaluate_each
from saliq.runtime.loading import SavedModel

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One MLP is felt far less than the others."""
    model = tiny_model(**WIDE, initializer_range=0.03)
    model.model.layers[0].mlp.down_proj.weight.data /= 100
    return save_tiny(tmp_path_factory.mktemp("source"), model=model)


@pytest.fixture(scope="module")
def result(source, tmp_path_factory):
    return quantize_mix(source, tmp_path_factory.mktemp("result"), "q3_k_m")


def types_of(report):
    return {layer["name"].removeprefix("model."): layer["scheme"] for layer in report["layers"]}


def test_measured_types_take_no_more_room_and_do_less_harm(source, result, tmp_path):
    measured, file = result
    fixed, fixed_file = quantize_mix(source, tmp_path, "q3_k_m", fixed_mix=True)
    assert file.name == "model-Q3_K_M.gguf"
    assert 0.97 < file.stat().st_size / fixed_file.stat().st_size <= 1
    assert measured["held_out"]["kl"] < 0.8 * fixed["held_out"]["kl"]
    assert (types_of(fixed)["lm_head"], types_of(fixed)["embed_tokens"]) == ("Q6_K", "Q3_K")
    types = types_of(measured)
    assert types["layers.0.mlp.up_proj"] == "Q2_K" != types["layers.1.mlp.up_proj"]
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert stored["blk.1.attn_v.weight"].tensor_type.name == types["layers.1.self_attn.v_proj"]
    assert measured["size"]["bytes"] == sum(tensor.n_bytes for tensor in stored.values())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {}),
        ("gemma2", {}),
        ("granitemoe", {"effort": "rtn"}),
        pytest.param("qwen2_moe", {}, marks=slow),
        pytest.param("phi3", {"effort": "awq"}, marks=slow),
        pytest.param("llama 3", {"effort": "best"}, marks=slow),
        pytest.param("llama 3", {"rotate": True, "skip": "o_proj"}, marks=slow),
    ],
)
def test_the_reported_kl_is_the_files(tmp_path, name, options):
    source = save_model(tmp_path / "source", name, hidden_size=256, initializer_range=0.05)
    report, _ = quantize_mix(source, tmp_path / "out", "q2_k", calib=None, **options)
    assert held_out_kl(source, tmp_path / "out") == pytest.approx(
        report["held_out"]["kl"], rel=0.05
    )


def test_a_run_resumes_to_the_same_bytes(source, result, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        quantize_mix(source, tmp_path, "q3_k_m", on_block=Stored(after=1))
    _, file = quantize_mix(source, tmp_path, "q3_k_m", on_block=(solved := Stored()))
    assert solved == [1]
    assert file.read_bytes() == result[1].read_bytes()
    assert quantize_mix(source, tmp_path, "q3_k_m")[0]["files"] == result[0]["files"]


@slow
def test_with_little_memory_and_in_ranks(source, result, tmp_path):
    with paging(tmp_path / "paged"):
        paged, _ = quantize_mix(source, tmp_path / "paged", "q3_k_m")
    assert in_ranks(2, source, tmp_path / "ranks", scheme="q3_k_m", group_size=None) == [0, 0]
    shared, _ = quantize_mix(source, tmp_path / "ranks", "q3_k_m")
    for report in (paged, shared):
        assert report["held_out"]["kl"] == pytest.approx(result[0]["held_out"]["kl"], rel=0.15)


def test_the_commands_take_the_result(source, result, tmp_path):
    folder, alone = result[1].parent, shutil.copy(result[1], tmp_path)

    def said(*arguments):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        return " ".join(done.stdout.split())

    assert "to Q3_K" in said("inspect", source, "--scheme", "q3_k_m")
    for path in (folder, alone):
        assert "Format gguf: " in (inspected := said("inspect", path))
        assert f"{result[0]['size']['bits_per_weight']:.2f} overall" in inspected
        said("report", path, "--output", page := tmp_path / "page.html")
        assert "gguf" in page.read_text()
    replies = {
        said("generate", p, "--prompt", "Hi", "--max-new-tokens", 4) for p in (folder, alone)
    }
    assert len(replies) == 1
    first, second = evaluate_each([folder, alone], source, windows=1, length=32)
    assert first == second and first.bytes == result[0]["size"]["bytes"]


@pytest.mark.parametrize("family", ["gemma3", pytest.param("idefics3", marks=slow)])
def test_a_tower_gets_a_file_of_its_own(tmp_path, family):
    source = save_viewer(tmp_path / "source", family)
    _, file = quantize_mix(source, out := tmp_path / "out", effort="rtn")
    assert f"{file.name} --mmproj mmproj.gguf" in (out / "README.md").read_text()
    original = SavedModel(source).load(torch.float32, torch.device("cpu"))
    loaded = saliq.load(out, torch.float32, "cpu").state_dict()
    tower = {n: t for n, t in original.state_dict().items() if "vision" in n or "project" in n}
    torch.testing.assert_close({name: loaded[name] for name in tower}, tower)
    (out / "mmproj.gguf").unlink()
    with pytest.raises(saliq.ModelError, match="no mmproj file"):
        saliq.load(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "q4_k_m,self_attn=fp8"}, "stands alone"),
        ({"scheme": "mlp=q6_k"}, "stands alone"),
        ({"format": "awq"}, "is for the format gguf"),
        ({"group_size": 32}, "its own groups"),
        ({"kv_cache": "fp8"}, "no use in GGUF"),
        ({"head_bits": 8}, "not for --scheme"),
        ({"scheme": None, "fixed_mix": True}, "goes with a --scheme for GGUF"),
    ],
)
def test_options_that_do_not_go_with_a_mix(source, tmp_path, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        saliq.quantize(source, tmp_path / "out", **{"scheme": "q4_k_m"} | options)
    assert not (tmp_path / "out").exists()
