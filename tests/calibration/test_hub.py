import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from saliq.core.errors import CalibrationError

TOKENS = {
    "acme/plain": 1,
    "hf:acme/plain": 1,
    "acme/plain:test": 2,
    "acme/plain::test": 2,
    "acme/languages:en": 3,
    "acme/languages:fr": 4,
    "acme/languages:fr:test": 5,
    "acme/large": 6,
}
ERRORS = {
    "acme/missing": "no such file or folder, and it cannot be read from the Hub",
    "acme/languages": "choose one of the configs 'en', 'fr', as in acme/languages:en",
    "acme/languages:de": "choose one of the configs 'en', 'fr'",
    "acme/plain:dev": "no config or split 'dev'; its splits are 'train', 'test'",
}


@pytest.fixture(scope="module")
def streamed(tmp_path_factory):
    pytest.importorskip("datasets")
    home = tmp_path_factory.mktemp("hub")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and "proxy" not in name.lower()
    }
    program = Path(__file__).with_name("stream_from_mock_hub.py")
    result = subprocess.run(
        [sys.executable, program, *TOKENS, *ERRORS],
        env=environment | {"HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"},
        cwd=home,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def without_datasets(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKENS)
def test_a_name_selects_config_and_split(streamed, name):
    assert streamed[name].get("rows") == [[TOKENS[name]]], streamed[name]
    assert streamed[name]["origin"] == name


@pytest.mark.slow
@pytest.mark.parametrize("name", ERRORS)
def test_a_wrong_name_gets_the_choices(streamed, name):
    assert ERRORS[name] in streamed[name]["error"]


@pytest.mark.slow
def test_only_the_first_records_are_streamed(streamed):
    assert (
        "Only the first 5,000 records of acme/large were read." in streamed["acme/large"]["notes"]
    )


@pytest.mark.usefixtures("without_datasets")
def test_the_missing_extra_is_named(run):
    with pytest.raises(CalibrationError, match=r"pip install '\.\[datasets\]'"):
        run("acme/plain")


@pytest.mark.usefixtures("without_datasets")
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("data/trian.jsonl", "Did you mean data/train.jsonl?"),
        ("dta/train.jsonl", "owner/name"),
        ("data/other", "owner/name"),
        ("./acme/plain", "owner/name"),
        (Path("acme/plain"), "owner/name"),
        ("wikitext", "owner/name"),
        ("~nobody-at-all/a.txt", "owner/name"),
        ("Some words to calibrate on.", "pass it in a list"),
        ("many words " * 50, "pass it in a list"),
    ],
)
def test_a_mistyped_path_never_goes_to_the_hub(run, save, name, hint):
    save("data/train.jsonl", "{}")
    with pytest.raises(CalibrationError, match=r"no such file or folder\. ") as caught:
        run(name)
    assert hint in str(caught.value)
