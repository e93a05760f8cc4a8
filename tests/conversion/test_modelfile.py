"""Where a Modelfile goes, and what it says. tests/consumers/test_ollama.py has Ollama run it."""

from runtime.checkpoints import save_packed

from saliq import convert


def test_one_beside_a_lone_file_never_replaces_another(tmp_path):
    save_packed(source := tmp_path / "a")
    (source / "generation_config.json").write_text('{"top_k": 20.0, "top_p": "all", "min_p": 0.1}')
    file, modelfile = tmp_path / "my otter.gguf", tmp_path / "my otter.Modelfile"
    assert "Its Modelfile is my otter.Modelfile." in convert(source, file)["notes"]
    lines = modelfile.read_text().splitlines()
    assert lines[0] == 'FROM "./my otter.gguf"' and lines[1].startswith("TEMPLATE")
    assert lines[-2:] == ["PARAMETER top_k 20", "PARAMETER min_p 0.1"]
    modelfile.write_text("Mine")
    assert "was there, and stays" in convert(source, file, overwrite=True)["notes"][-1]
    assert modelfile.read_text() == "Mine"


def test_a_template_that_counts_its_turns_is_not_passed_off_as_another(tmp_path):
    save_packed(source := tmp_path / "a")
    template = "{% for m in messages %}Round {{ loop.index }}: {{ m.content }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    notes = convert(source, tmp_path / "out", "gguf")["notes"]
    assert any("cannot be said in Ollama's terms" in note for note in notes)
    assert "TEMPLATE" not in (tmp_path / "out/Modelfile").read_text()
