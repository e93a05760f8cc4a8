"""A Hub model is quantized without ever being on the disk whole."""

import huggingface_hub
import pytest
import safetensors.torch
from mock_hub import NAME, mock_hub
from runs import quantize, weight_bytes
from tiny import save_tiny

import saliq
from saliq.checkpoint.hub import remote
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

OPTIONS = {"samples": 2, "effort": "awq"}
STREAMED = OPTIONS | {"stream_source": True}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return save_tiny(folder, num_hidden_layers=8, shard_size="150KB")


@pytest.fixture(scope="module")
def expected(sharded, tmp_path_factory):
    quantize(sharded, out := tmp_path_factory.mktemp("local"), **OPTIONS)
    return weight_bytes(out)


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    with mock_hub(sharded, tmp_path / "cache", monkeypatch) as served:
        served.shards = sorted(name for name in served.files if name.endswith(".safetensors"))
        yield served


def test_the_default_effort_streams_in_one_pass(hub, out):
    report = quantize(NAME, out, stream_source=True)
    assert report["recipe"]["effort"] == "standard"
    assert {hub.downloads[name] for name in hub.shards} == {1}
    assert all(layer["error"] < layer["rtn_error"] for layer in report["layers"])


def test_each_shard_is_fetched_once_and_dropped(hub, out, tmp_path, expected):
    held = []
    hub.on_download = lambda _: held.append(len(list(out.rglob("*.safetensors"))))
    quantize(NAME, out, **STREAMED)
    assert weight_bytes(out) == expected
    assert {hub.downloads[name] for name in hub.shards} == {1}
    assert len(hub.shards) >= 9 and max(held) <= 4
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert not (out / "saliq-unfinished").exists()


@pytest.mark.slow
def test_rotation_fetches_no_shard_early(hub, sharded, out, tmp_path):
    quantize(sharded, tmp_path / "local", rotate=True, **OPTIONS)
    quantize(NAME, out, rotate=True, **STREAMED)
    assert weight_bytes(out) == weight_bytes(tmp_path / "local")
    assert {hub.downloads[name] for name in hub.shards} == {1}


@pytest.mark.slow
def test_broken_downloads_are_tried_again(hub, out, expected):
    faults = {hub.shards[3]: ["cut"], hub.shards[5]: ["garbled", "garbled"]}
    hub.on_download = lambda name: faults[name].pop() if faults.get(name) else None
    quantize(NAME, out, **STREAMED)
    assert not any(faults.values())
    assert weight_bytes(out) == expected


@pytest.mark.parametrize(("fault", "attempts"), [("garbled", 3), ("refused", 1)])
@pytest.mark.slow
def test_lasting_failure_loses_no_work(hub, out, expected, fault, attempts):
    hub.on_download = lambda name: fault if name == hub.shards[6] else None
    with pytest.raises(saliq.ModelError, match=f"{hub.shards[6]} could not be fetched"):
        quantize(NAME, out, **STREAMED)
    assert hub.downloads[hub.shards[6]] == attempts
    assert len(list(out.rglob("block-*.json"))) >= 3
    hub.on_download = lambda _: None
    quantize(NAME, out, **STREAMED)
    assert weight_bytes(out) == expected


@pytest.mark.slow
def test_the_users_cached_shards_are_used_and_kept(hub, out, expected):
    cached = huggingface_hub.hf_hub_download(NAME, hub.shards[4])
    quantize(NAME, out, **STREAMED)
    assert weight_bytes(out) == expected
    assert hub.downloads[hub.shards[4]] == 1
    assert safetensors.torch.load_file(cached)


@pytest.mark.slow
def test_nan_is_named_and_mended_weights_are_another_job(hub, out):
    name, sound = hub.shards[4], hub.files[hub.shards[4]]
    tensors = safetensors.torch.load(sound)
    tensors[min(tensors)].view(-1)[0] = float("nan")
    hub.files[name] = safetensors.torch.save(tensors)
    with pytest.raises(saliq.ModelError, match=f"{min(tensors)}.*NaN"):
        quantize(NAME, out, **STREAMED)
    hub.files[name] = sound
    with pytest.raises(saliq.OutputError, match="weights changed"):
        quantize(NAME, out, **STREAMED)


def test_inspect_reads_headers_alone(hub):
    found = inspect(NAME, Recipe(samples=1), False, stream_source=True)
    assert found["blocks"] == 8
    assert not any(hub.downloads[name] for name in hub.shards)


def test_what_cannot_be_streamed(hub, sharded, out):
    with pytest.raises(saliq.SettingsError, match="Hub name"):
        quantize(sharded, out, **STREAMED)
    del hub.files["model.safetensors.index.json"]
    with pytest.raises(saliq.SettingsError, match="needs safetensors"):
        quantize(NAME, out, **STREAMED)
