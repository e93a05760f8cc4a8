"""No file of a result, in any format, tells where it was made, by whom, or on what text."""

import json
import shutil
from typing import get_args

import pytest
from runs import all_bytes, config_of, quantize
from runtime.checkpoints import edit_json
from tiny import tiny_model, tiny_tokenizer
from tiny_vila import save_tiny_vila

import saliq
from saliq.formats.names import FormatName

USER, TEXT = "ottoline", "the swordfish ledger"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home" / USER).mkdir(parents=True)
    for name in ("USER", "LOGNAME", "USERNAME"):
        monkeypatch.setenv(name, USER)
    return folder


def as_a_trainer_leaves_it(folder, home):
    base, data = str(home / "base"), rf"C:\Users\{USER} Smith\data"
    edit_json(folder / "config.json", _name_or_path=base, resume_path=f"runs/{USER}/last")
    if (folder / "tokenizer_config.json").exists():
        paths = {"name_or_path": base, "special_tokens_map_file": f"{base}/map.json"}
        edit_json(folder / "tokenizer_config.json", **paths)
    (folder / "README.md").write_text(
        f"---\nlicense: mit\nbase_model: {base}\ndatasets: [{json.dumps(data)}, acme/fish]\n"
        f"model-index:\n- name: /scratch/{USER}/run\n---\n# /scratch/{USER}/run\n"
        f"Tuned from [{base}](http://127.0.0.1/{base}) on {data}, with `/Users/{USER}/a.yaml`.\n"
    )
    return folder


def assert_silent(folder, home):
    saliq.report(folder)
    files = all_bytes(folder)
    assert len(files) >= 8
    for path, content in files.items():
        for secret in (USER, home.parent.parent.name, "swordfish", "diary"):
            assert secret.encode() not in content.lower(), (path, secret)


def test_every_file_of_every_format(home):
    model, source = tiny_model(**WIDE), home / "tuned"
    model.save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    as_a_trainer_leaves_it(source, home)
    (diary := home / "diary.txt").write_text("\n\n".join(f"{n}: {TEXT}" * 9 for n in range(40)))
    options = {"symmetric": True, "group_size": 128, "calib": diary}
    quantize(source, out := home / "out", effort="awq", **options)
    assert_silent(out, home)
    card = (out / "README.md").read_text()
    assert "datasets: [acme/fish]" in card and "Tuned from LOCAL_PATH on LOCAL_PATH" in card
    for format in ("gguf", "dense"):  # These are written anew from the source's files.
        quantize(source, home / f"as-{format}", effort="rtn", format=format, **options)
        assert_silent(home / f"as-{format}", home)

    # As an earlier release or another tool left it, and with a note that names its config.
    theirs = as_a_trainer_leaves_it(shutil.copytree(out, home / "theirs"), home)
    entry = config_of(theirs)["quantization_config"] | {"group_size": 64}
    edit_json(theirs / "config.json", quantization_config=entry)
    for format in get_args(FormatName):
        assert "config.json declares" in saliq.convert(theirs, home / format, format)["notes"][0]
        assert_silent(home / format, home)


def test_the_parts_of_a_vila_checkpoint(home):
    source = save_tiny_vila(home / "tuned")
    for part in ("", "llm", "vision_tower", "mm_projector"):
        as_a_trainer_leaves_it(source / part, home)
    quantize(source, home / "out", effort="rtn")
    assert_silent(home / "out", home)
    assert "saliq.load(" in (home / "out/README.md").read_text()
