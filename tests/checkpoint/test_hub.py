"""Models by their Hub names, from a mock of the Hub."""

import json
import logging
import time
from email.utils import formatdate

import pytest
import torch
import transformers
from huggingface_hub import constants
from mock_hub import COMMIT, NAME, files_in, mock_hub
from runs import quantize, tensors_in, weight_bytes
from safetensors.torch import save
from tiny import save_tiny

import saliq
from awq import AutoAWQForCausalLM
from saliq.checkpoint.hub.resolving import model_folder

OTHER_COMMIT = "d" * 40
SPARE = (
    *("model.nemo", "model.keras", "weights.npz", "tf_model.h5", "pytorch_model.bin"),
    *("consolidated.safetensors", "model.fp16.safetensors", "model-00009-of-00009.safetensors"),
    *("last-checkpoint/model.safetensors", "last-checkpoint/config.json", "optimizer.bin"),
    *("onnx/model.onnx", "original/consolidated.00.pth", "4bit/model.safetensors", "train.jsonl"),
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("source"), shard_size="150KB")
    (folder / "README.md").write_text("A card.")
    return folder


@pytest.fixture(scope="module")
def result(source, tmp_path_factory):
    quantize(source, out := tmp_path_factory.mktemp("local"), effort="rtn")
    return out


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    with mock_hub(source, tmp_path / "cache", monkeypatch) as served:
        yield served


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def waits(monkeypatch):
    """Each sleep of a second or more, which is not slept."""
    asked, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: asked.append(s) if s >= 1 else sleep(s))
    return asked


def unlisted(status):
    return lambda _, path: (status, {}) if path.startswith("/api/") else None


def test_only_what_the_model_needs_is_fetched(hub, result, out):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(SPARE, b"spare")
    report = quantize(NAME, out, effort="rtn")
    assert set(hub.downloads) == needed
    assert weight_bytes(out) == weight_bytes(result)
    assert (report["source"]["repository"], report["source"]["commit"]) == (NAME, COMMIT)
    assert "cache" not in json.dumps(report["source"])


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    ("config", "needed"),
    [
        ({}, {"pytorch_model.bin": b"weights"}),
        (
            {"auto_map": {"AutoModel": "modeling_x.Model"}},
            {"pytorch_model.bin": b"w", "modeling_x.py": b"from .parts import a", "parts.py": b"a"},
        ),
        (
            {},
            {"pytorch_model.bin": b"w", "modules.json": b'[{"path": ""}, {"path": "2_Dense"}]'}
            | {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": b"w"},
        ),
        (
            {"llm_cfg": {"a": 1}, "vision_tower_cfg": "./tower", "mm_projector_cfg": {"a": 1}},
            {f"{part}/config.json": b"{}" for part in ("llm", "tower", "mm_projector")}
            | {f"{part}/pytorch_model.bin": b"w" for part in ("llm", "tower", "mm_projector")}
            | {"llm/tokenizer.json": b"{}", "tower/preprocessor_config.json": b"{}"},
        ),
    ],
    ids=["pickle", "own code", "sentence-transformers", "VILA"],
)
def test_every_part_of_a_model_is_fetched(hub, config, needed, is_listed):
    needed = needed | {"config.json": json.dumps(config).encode()}
    hub.files.clear()
    spare = ("2_Dense/pytorch_model.bin", "checkpoint-9/pytorch_model.bin", "llm/model.npz")
    hub.files |= needed | dict.fromkeys(spare, b"spare")
    if not is_listed:
        hub.on_request = unlisted(500)
    assert files_in(model_folder(NAME)) == needed


@pytest.mark.parametrize(("status", "streamed"), [(403, False), (404, False), (503, True)])
def test_a_hub_that_serves_files_but_does_not_list_them(hub, result, out, waits, status, streamed):
    hub.on_request = unlisted(status)
    quantize(NAME, out, effort="rtn", stream_source=streamed)
    assert weight_bytes(out) == weight_bytes(result)
    assert {path.name for path in out.iterdir()} == {path.name for path in result.iterdir()}
    assert not waits


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_model_that_transformers_cached_needs_no_hub(hub, result, out, monkeypatch, outage):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    assert not hub.downloads["README.md"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.on_request = lambda *_: (503, {})
    assert quantize(NAME, out, effort="rtn")["source"]["commit"] == COMMIT
    assert weight_bytes(out) == weight_bytes(result)


@pytest.mark.parametrize("is_config_cached", [False, True])
def test_offline_without_the_weights(hub, out, monkeypatch, waits, is_config_cached):
    if is_config_cached:
        transformers.AutoConfig.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for streamed in (False, True):
        with pytest.raises(saliq.ModelError, match="HF_HUB_OFFLINE is set, and the cache lacks"):
            quantize(NAME, out, stream_source=streamed)
    assert not waits


GATED = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access to it is restricted."}


@pytest.mark.parametrize(
    ("name", "revision", "refusal", "message"),
    [
        (NAME, None, (401, GATED), "Access to it is restricted.*gated.*hf auth login"),
        (NAME, None, (403, GATED), "Access to it is restricted.*gated.*hf auth login"),
        ("acme/modle", None, None, "Invalid username or password.*spelling.*hf auth login"),
        (NAME, "v9", None, "revision 'v9'.*Invalid rev id: v9.*branch, tag or commit"),
        (NAME, None, (503, {"X-Error-Message": "Back soon"}), r"Back soon \(HTTP 503\)"),
    ],
)
def test_a_refusal_is_told_at_once_with_the_reason(hub, out, name, revision, refusal, message):
    hub.on_request = lambda *_: refusal
    calls = (
        lambda: quantize(name, out, revision=revision),
        lambda: quantize(name, out, revision=revision, stream_source=True),
        lambda: saliq.load(name, revision=revision),
        lambda: AutoAWQForCausalLM.from_pretrained(name, revision=revision),
    )
    for call in calls:
        with pytest.raises(saliq.ModelError, match=message):
            call()
    assert len([path for path in hub.requests if name in path]) == len(calls)
    assert not out.exists()


def test_a_repository_that_is_no_model(hub, out):
    config = hub.files["config.json"]
    hub.files.clear()
    hub.files["model.gguf"] = b"GGUF"
    with pytest.raises(saliq.ModelError, match=r"has no config\.json"):
        quantize(NAME, out)
    hub.files["config.json"] = config
    with pytest.raises(saliq.ModelError, match="has no weights that saliq reads"):
        quantize(NAME, out)
    assert not hub.downloads["model.gguf"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_revision_is_followed_once_and_then_pinned(hub, result, out, streamed):
    hub.commits[OTHER_COMMIT], hub.revisions["refs/pr/1"] = dict(hub.files), OTHER_COMMIT
    hub.files.clear()
    hub.on_download = lambda _: hub.revisions.update({"refs/pr/1": COMMIT})
    report = quantize(NAME, out, effort="rtn", revision="refs/pr/1", stream_source=streamed)
    assert report["source"]["commit"] == OTHER_COMMIT
    assert weight_bytes(out) == weight_bytes(result)


def test_a_result_is_loaded_at_a_revision(hub, result):
    hub.commits[OTHER_COMMIT], hub.revisions["awq"] = files_in(result), OTHER_COMMIT
    hub.commits[OTHER_COMMIT] |= dict.fromkeys(SPARE, b"spare")
    ids = torch.arange(9)[None]
    expected = saliq.load(result, "float32", "cpu")(ids).logits
    assert torch.equal(saliq.load(NAME, "float32", "cpu", revision="awq")(ids).logits, expected)
    options = {"revision": "awq", "device_map": "cpu", "torch_dtype": "float32"}
    assert torch.equal(AutoAWQForCausalLM.from_quantized(NAME, **options)(ids).logits, expected)
    assert not set(SPARE) & set(hub.downloads)


def test_a_folder_has_no_revision(source, result, out):
    with pytest.raises(saliq.SettingsError, match="--revision is for a model that is given by"):
        quantize(source, out, revision="main")
    with pytest.raises(saliq.SettingsError, match="--revision is for a model that is given by"):
        saliq.load(result, revision="main")
    assert json.loads((result / "saliq-report.json").read_text())["source"]["commit"] is None


@pytest.mark.parametrize("header", ["RateLimit", "seconds", "date"])
@pytest.mark.parametrize("limited", ["config.json", "00002-of"])
def test_a_rate_limit_is_waited_out(hub, result, out, waits, caplog, header, limited):
    headers = {
        "RateLimit": {"RateLimit": '"resolvers";r=0;t=290'},
        "seconds": {"Retry-After": "290"},
        "date": {"Retry-After": formatdate(time.time() + 300, usegmt=True)},
    }[header]
    hub.on_request = lambda _, path: (429, headers) if limited in path and not waits else None
    with caplog.at_level(logging.WARNING):
        quantize(NAME, out, effort="rtn", stream_source=True)
    assert len(waits) == 1 and 200 < waits[0] <= 301
    assert "rate limit" in caplog.text
    assert weight_bytes(out) == weight_bytes(result)


def test_a_file_of_weights_is_fetched_by_its_name_alone(hub, result):
    hub.files.clear()
    hub.files |= {
        name: body for name, body in files_in(result).items() if "safetensors" not in name
    }
    hub.files |= {"w4-g32.safetensors": save(tensors_in(result)), "w4-g64.safetensors": b"spare"}
    model = AutoAWQForCausalLM.from_quantized(NAME, "w4-g32.safetensors", device_map="cpu")
    assert model(torch.arange(9)[None]).logits.isfinite().all()
    assert not hub.downloads["w4-g64.safetensors"]
