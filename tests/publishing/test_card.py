"""A result's own card, as the Hub's library and a Markdown parser read it."""

import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from runs import quantize
from runtime.checkpoints import edit_json

import saliq

BODY = "# Otter\n\nIt scores 71 on Ünïcode.\n\n---\n\nMore.\n"
CARD = f"""---
license: other
license_link: ./LICENSE
language: [en, no]
base_model: acme/otter-base
tags: [chat, onnx]
extra_gated_prompt: |
  Agree first.
model-index:
- name: otter
  results: [{{task: {{type: t}}, dataset: {{name: d, type: d}}, metrics: [{{type: m, value: 71}}]}}]
---
{BODY}"""


def card_in(folder):
    return (folder / "README.md").read_text("utf-8")


@pytest.fixture
def converted(result, tmp_path):
    """The card that a checkpoint with this one gets, and the notes."""

    def run(card, name="README.md"):
        (result / "README.md").unlink()
        (result / name).write_bytes(card if isinstance(card, bytes) else card.encode())
        notes = saliq.convert(result, tmp_path / "out", overwrite=True)["notes"]
        (result / name).rename(result / "README.md")
        return card_in(tmp_path / "out"), notes

    return run


def test_a_model_from_the_hub_and_its_conversions(bare, tmp_path):
    source = shutil.copytree(bare, tmp_path / "models--acme--otter/snapshots" / ("ab" * 20))
    (source / "README.md").write_text(CARD, "utf-8")
    report = quantize(source, out := tmp_path / "out", effort="awq", skip="layers.0.*", calib=None)
    saliq.convert(out, tmp_path / "once", "compressed-tensors")
    saliq.convert(tmp_path / "once", tmp_path / "twice", "gguf")
    assert len(report["held_out"]["by_kind"]) > 1
    for name, format, line in (
        ("out", "awq", 'AutoModelForCausalLM.from_pretrained("path/to/this/model"'),
        ("once", "compressed-tensors", "vllm serve path/to/this/model"),
        ("twice", "gguf", "ollama create my-model -f Modelfile"),
    ):
        text = card_in(tmp_path / name)
        data = ModelCard(text).data
        assert (data.base_model, data.get("base_model_relation")) == ("acme/otter", "quantized")
        assert (data.license, data.license_link) == ("other", "./LICENSE")
        assert data.tags == ["chat", "saliq", "quantized", format]
        assert data.get("extra_gated_prompt") == "Agree first.\n" and not data.eval_results
        assert "language: [en, no]\n" in text
        assert text.endswith(f"\n\n{BODY}") and text.count("## Settings") == 1
        assert line in text and "ab" * 20 in text
        assert "| `--effort` | `awq` |" in text and "| `--skip` | `layers.0.*` |" in text
        for kind, score in report["held_out"]["by_kind"].items():
            assert f"| {kind} | {score['kl']:.4g} | {score['top1']:.1%} |" in text
    assert f"| {report['size']['bytes'] / 1024:.1f} KiB |" in card_in(out)


def test_a_folders_parent_is_not_taken_for_the_original(converted):
    assert ModelCard(converted(CARD)[0]).data.base_model is None


def test_a_card_reads_alike_however_it_was_saved(converted):
    expected = converted(CARD)
    for saved in (
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.encode("utf-16"),
        CARD.encode("cp1252"),
        "\n" + CARD.replace("---\n", "--- \n", 2).rstrip(),
    ):
        assert converted(saved) == expected
    assert converted(CARD, "Readme.md") == expected


@pytest.mark.parametrize(
    ("card", "kept", "note"),
    [
        ("---\n---\nText", "\nText\n", None),
        ("---\nA motto\n---\nText", "---\nA motto\n---\nText", None),
        ("---\ntags: chat\ndate: 2025-13-45\nlicense:\n---", "date: 2025-13-45\n", None),
        ("---\na: &x [*x]\ntags: *x\n---\nText", "\nText\n", None),
        ("---\nlicense: [mit\n---\nText", "```yaml\nlicense: [mit\n```\n\nText", "not valid YAML"),
        (b"\x00\xff\x01", "<!-- saliq: end -->", "README.md is not a text file"),
    ],
)
def test_odd_cards(converted, card, kept, note):
    text, notes = converted(card)
    assert kept in text and "- saliq\n" in text
    assert [note in each for each in notes] == ([True] if note else [])


def test_values_stay_text(result, tmp_path):
    odd = "<script>x</script> | `` *a* [b](c)\n<!-- saliq: end -->"
    recipe, calibration = {"skip": [odd]}, {"tokens": 5, "origin": odd}
    edit_json(result / "saliq-report.json", recipe=recipe, calibration=calibration)
    saliq.convert(result, tmp_path / "out")
    own = ModelCard(card_in(tmp_path / "out")).text
    tokens = MarkdownIt().enable("table").parse(own)
    inline = [part for token in tokens for part in token.children or ()]
    assert not {"html_inline", "link_open", "em_open"} & {part.type for part in inline}
    assert sum(" ".join(odd.split()) in part.content for part in inline) == 2


def test_a_damaged_report_does_not_stop_a_conversion(result, tmp_path):
    edit_json(result / "saliq-report.json", held_out={"kl": "low"})
    saliq.convert(result, tmp_path / "out")
    assert "converted by saliq" in card_in(tmp_path / "out")


def test_an_edited_card_and_modelfile_outlive_overwriting(made, tmp_path):
    saliq.convert(made, tmp_path, "gguf")
    mine = {
        name: (tmp_path / name).read_bytes() + b"# Mine\n" for name in ("README.md", "Modelfile")
    }
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    saliq.convert(made, tmp_path, "gguf", overwrite=True)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
