"""`--effort max`: steps that are tuned by gradient."""

import pytest
import torch
from consumers.families import save_family
from crashes import ctrl_c_once_written, paging
from runs import held_out_kl, quantize, tensors_in, weight_bytes
from teams import in_ranks
from tiny import tiny_model

import saliq
from saliq.core.errors import ResourceError
from saliq.quantization import own_text
from saliq.quantization.memory.footprint import Footprint
from saliq.quantization.resume import shards
from saliq.quantization.tuning import descent, factors, stage

MAX = {"effort": "max", "bits": 2, "calib": None}


@pytest.fixture(scope="module")
def tuned(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    return quantize(source, out, **MAX), out


@pytest.fixture
def in_float32(monkeypatch):
    monkeypatch.setattr("saliq.core.products.has_fast_bfloat16", lambda _: False)


def test_only_steps_change_and_the_kl_falls(source, tmp_path):
    shares = []
    for seed in range(3):  # So little text gains from nearly nothing to 8%, by the draw.
        out, folder = tmp_path / f"best-{seed}", tmp_path / f"max-{seed}"
        best = quantize(source, out, seed=seed, **MAX | {"effort": "best"})
        report = quantize(source, folder, seed=seed, **MAX)
        assert report["trial"]["kept"] == "tuned"
        assert report["held_out"]["kl"] == report["trial"]["tuned_kl"] < best["held_out"]["kl"]
        shares.append(report["held_out"]["kl"] / best["held_out"]["kl"])
        before, after = tensors_in(out), tensors_in(folder)
        changed = {key for key in before if not torch.equal(before[key], after[key])}
        assert before.keys() == after.keys()
        assert changed == {key for key in before if key.endswith("weight_scale")}
    assert sum(shares) / len(shares) < 0.99


def test_the_reported_kl_is_the_files(source, tuned):
    report, folder = tuned
    assert held_out_kl(source, folder) == pytest.approx(report["held_out"]["kl"], rel=0.02)


def test_the_gradient_is_that_of_the_whole_models_kl(source, tmp_path, monkeypatch, in_float32):
    quantize(source, tmp_path / "best", effort="best", device="cpu")
    saliq.convert(tmp_path / "best", tmp_path / "dense", "dense", dtype="float32")
    found, given, update = {}, [], descent.Descent.update

    def note(_, block, layers, gradient):
        for name, own in factors.by_layer(gradient, layers).items():
            found[block.path(name)] = own

    def once(self, rows):
        update(self, given.extend(rows) or rows)
        raise KeyboardInterrupt

    monkeypatch.setattr(factors.StepFactors, "descend", note)
    monkeypatch.setattr(descent.Descent, "update", once)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "max", effort="max", device="cpu")

    original, ids = tiny_model(num_hidden_layers=3), torch.tensor(given)
    model = type(original).from_pretrained(tmp_path / "dense")
    (-original(ids).logits.softmax(-1) * model(ids).logits.log_softmax(-1)).sum().backward()
    assert len(found) == 21
    for name, gradient in found.items():
        weight = model.get_submodule(name).weight
        expected = (weight.grad * weight.detach()).unflatten(1, (-1, 32)).sum(-1)
        assert (gradient - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("file", ["text-0000000.json", "factors.json", "block-00001.json"])
def test_a_stopped_run_goes_on_to_the_same_bytes(source, tuned, out, monkeypatch, capsys, file):
    monkeypatch.setattr(stage, "_SECONDS_BETWEEN_SAVES", 0)
    with ctrl_c_once_written(f"tuned/{file}"):
        quantize(source, out, **MAX)
    quantize(source, out, progress=True, **MAX)
    said = capsys.readouterr().err
    assert "Sampling 64 " not in said and ("tuned 1/" in said) == file.startswith("text")
    assert weight_bytes(out) == weight_bytes(tuned[1])


def test_blocks_that_are_held_give_the_same_bytes(source, tuned, out, monkeypatch):
    decoded, real = [], shards.from_stored
    monkeypatch.setattr(shards, "from_stored", lambda *given: decoded.append(1) or real(*given))
    monkeypatch.setattr(Footprint, "shelf_room", lambda *_: 1 << 26)
    quantize(source, out, **MAX)
    assert len(decoded) == 3 * 3  # To tune, to write and to score.
    assert weight_bytes(out) == weight_bytes(tuned[1])


def test_steps_that_do_harm_are_not_kept(source, tmp_path, monkeypatch):
    monkeypatch.setattr(factors, "_RATE", -1.0)
    report = quantize(source, tmp_path / "max", effort="max")
    best = quantize(source, tmp_path / "best", effort="best")
    assert report["trial"].pop("tuned_kl") > report["held_out"]["kl"]
    assert report["trial"] == best["trial"]
    assert weight_bytes(tmp_path / "max") == weight_bytes(tmp_path / "best")


def test_a_model_too_large_to_write_is_tuned_on_the_calibration(source, out, monkeypatch, capsys):
    def refuse(*_):
        raise ResourceError("No room.")

    monkeypatch.setattr(own_text, "choose_dtype", refuse)
    report = quantize(source, out, progress=True, **MAX)
    assert "No room.\nTuning the steps on 384 tokens" in capsys.readouterr().err
    assert "tuned_kl" in report["trial"]


def test_other_schemes_are_left_as_best_makes_them(source, out, capsys):
    report = quantize(source, out, effort="max", scheme="mxfp4", group_size=None, progress=True)
    assert "is as best" in capsys.readouterr().err and "tuned_kl" not in report["trial"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("gpt2", {}),
        ("qwen3_next", {}),
        ("llama4_text", {}),
        ("llama", {"format": "mlx"}),
        ("llama", {"head_bits": 8, "embedding_bits": 4}),
        ("llama", {"bits": None, "target_bits": 3, "rotate": True}),
    ],
)
def test_in_other_models_and_formats(tmp_path, in_float32, family, options):
    source = save_family(tmp_path / "source", family, torch.float32)
    report = quantize(source, tmp_path / "out", **MAX | options)
    assert report["trial"]["kept"] == "tuned"
    found = held_out_kl(source, tmp_path / "out")
    assert found == pytest.approx(report["held_out"]["kl"], rel=0.03)


@pytest.mark.slow
def test_with_little_memory_and_in_ranks(source, tuned, tmp_path):
    with paging(tmp_path / "paged"):
        paged = quantize(source, tmp_path / "paged", **MAX)
    assert in_ranks(2, source, tmp_path / "ranks", **MAX) == [0, 0]
    for report in (paged, quantize(source, tmp_path / "ranks", **MAX)):
        assert report["trial"]["kept"] == "tuned"
        assert report["held_out"]["kl"] == pytest.approx(tuned[0]["held_out"]["kl"], rel=0.15)
