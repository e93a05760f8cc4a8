"""`saliq push`, against a stand-in for the Hub."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from mock_hub import files_in
from publishing.stand_in import Repository
from runtime.checkpoints import edit_json
from typer.testing import CliRunner

import saliq
from saliq.cli import app

REPO = "acme/otter-awq"
STORED = Path(__file__).parents[1] / "data/stored/v1"


def files_on(hub):
    return {n: c for n, c in hub.repositories[REPO].files.items() if n != ".gitattributes"}


def test_a_results_own_files_are_listed_and_then_arrive_in_private(result, hub, capsys):
    saliq.report(result)
    own, said = files_in(result), []
    (result / "train.jsonl").write_text("{}")
    (result / "saliq-replaced").mkdir()
    (result / "saliq-replaced/config.json").write_text("{}")
    hub.on_request = lambda *_: said.append(capsys.readouterr().err)
    summary = saliq.push(result, REPO)

    assert all(f"  {name}\n" in said[0] for name in own) and "train.jsonl" in said[0]
    repo, arrived = hub.repositories[REPO], files_on(hub)
    assert repo.private and repo.commits == 2 and summary["url"] == f"{hub.address}/{REPO}"
    assert summary["files"] == {name: len(content) for name, content in arrived.items()}
    assert (result / "README.md").read_bytes() == own["README.md"]
    card = arrived.pop("README.md").decode()
    assert f"vllm serve {REPO}\n" in card and "path/to" not in card
    assert arrived == {name: content for name, content in own.items() if name != "README.md"}


def test_the_command(result, hub):
    def run(*options):
        done = CliRunner().invoke(app, ["push", str(result), REPO, *options])
        assert done.exit_code == 0, done.exception
        return done

    listed = run("--dry-run")
    assert "model.safetensors" in listed.stderr and "--base-model" in listed.stderr
    assert not hub.requests
    assert run().stdout.split() == ["Private", f"{hub.address}/{REPO}"]
    assert json.loads(run("--public", "--base-model", "acme/otter", "--json").stdout)["public"]
    data = ModelCard(files_on(hub)["README.md"].decode()).data
    assert (data.base_model, data.get("base_model_relation")) == ("acme/otter", "quantized")
    assert not hub.repositories[REPO].private and len(hub.uploads) == 1


def test_a_broken_upload_goes_on(made, tmp_path, hub, monkeypatch):
    monkeypatch.setenv("SALIQ_SHARD_SIZE", "70KB")
    saliq.convert(made, tmp_path)
    shards, allowed = len(list(tmp_path.glob("*.safetensors"))), iter([None])
    hub.on_request = lambda _, path: next(allowed, 410) if path.startswith("/storage") else None
    with pytest.raises(saliq.OutputError, match="The same command goes on"):
        saliq.push(tmp_path, REPO)
    assert not files_on(hub) and len(hub.uploads) == 1 < shards
    hub.on_request = lambda *_: None
    for _ in range(2):
        saliq.push(tmp_path, REPO)
        assert files_on(hub).keys() == files_in(tmp_path).keys()
        assert len(hub.uploads) == shards and hub.repositories[REPO].commits == 2


def test_an_edited_card_goes_as_utf8(result, hub):
    saliq.push(result, REPO)
    (result / "README.md").write_text("Über path/to/this/model\n", "utf-16", newline="\r\n")
    saliq.push(result, REPO)
    assert files_on(hub)["README.md"].decode() == "Über path/to/this/model\n"


def test_another_model_is_replaced_only_when_asked(result, hub):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "vocab.json"]
    theirs = dict.fromkeys([*stale, "config.json", "figure.png", "old/config.json"], b"theirs")
    hub.repositories[REPO] = Repository(private=True, files=dict(theirs))
    with pytest.raises(saliq.OutputError, match=r"config\.json, model-00001.*--overwrite"):
        saliq.push(result, REPO)
    with pytest.raises(saliq.OutputError, match=r"is private and holds more.*figure\.png"):
        saliq.push(result, REPO, overwrite=True, public=True)
    assert files_on(hub) == theirs and hub.repositories[REPO].private
    assert saliq.push(result, REPO, overwrite=True)["removed"] == stale
    assert files_on(hub).keys() == {*files_in(result), "figure.png", "old/config.json"}


def test_nothing_goes_to_a_public_repository_unasked(result, hub):
    hub.repositories[REPO] = Repository(private=False)
    with pytest.raises(saliq.OutputError, match=r"is public\. Pass --public"):
        saliq.push(result, REPO)
    assert not files_on(hub) and not hub.uploads


def test_a_path_that_the_model_needs_is_named_and_never_made_public(result, hub, capsys):
    edit_json(result / "config.json", mm_vision_tower="/home/someone/clip")
    with pytest.raises(saliq.OutputError, match=r"config\.json has a path.*mm_vision_tower"):
        saliq.push(result, REPO, public=True)
    assert not hub.requests
    saliq.push(result, REPO)
    assert "Warning: config.json has a path" in capsys.readouterr().err


def link_card(folder):
    (folder / "README.md").unlink()
    (folder / "README.md").symlink_to(shutil.copy(folder / "config.json", folder.parent / "notes"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "model.safetensors").write_text("x"), "is damaged"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "is missing"),
        (lambda folder: (folder / "saliq-report.json").unlink(), "has no saliq-report"),
        (lambda folder: (folder / "README.md").write_text("---\na: [\n---\n"), "not valid YAML"),
        (link_card, "is a link"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_what_is_not_a_sound_result(result, hub, harm, message):
    harm(result)
    with pytest.raises(saliq.OutputError, match=message):
        saliq.push(result, REPO)
    assert not hub.requests


def test_what_the_first_release_stored(hub, tmp_path):
    for name, message in (("unfinished", "unfinished run"), ("littered", "saliq convert")):
        with pytest.raises(saliq.OutputError, match=message):
            saliq.push(STORED / name, REPO)
    saliq.convert(STORED / "littered", tmp_path)
    saliq.push(tmp_path, REPO)
    assert "model.safetensors" in files_on(hub)
    assert not any(b"swordfish" in c or b"train.jsonl" in c for c in files_on(hub).values())


@pytest.mark.parametrize("name", ["otter", "", "a/b/c", "a/b c", "http://127.0.0.1/a/b"])
def test_a_name_that_is_none(made, name):
    with pytest.raises(saliq.SettingsError, match="OWNER/NAME"):
        saliq.push(made, name)


def test_without_the_right_to_write(made, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(saliq.OutputError, match=r"HTTP 401.*allowed to write"):
        saliq.push(made, REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(saliq.OutputError, match="HF_HUB_OFFLINE"):
        saliq.push(made, REPO)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(made / "no token"))
    with pytest.raises(saliq.SettingsError, match="hf auth login"):
        saliq.push(made, REPO)
    assert not hub.repositories
