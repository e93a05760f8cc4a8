from collections import Counter

import pytest

from saliq.calibration.embedded import draw_in_shares

KINDS = ["prose", "code", "mathematics", "dialogue", "multilingual"]


def test_no_data_means_the_embedded_corpus(run):
    calibration = run(None, samples=32, seq_len=256)
    assert calibration.origin == "embedded corpus (model-written)"
    assert list(map(len, calibration.rows)) == [256] * 32
    assert calibration.notes == []
    assert calibration == run(None, samples=32, seq_len=256)
    assert calibration.rows != run(None, samples=32, seq_len=256, seed=1).rows


def test_the_corpus_has_code_and_dialogue(texts):
    everything = "".join(texts(None, samples=10_000))
    assert "def " in everything
    assert "[assistant]" in everything


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (5, [1, 1, 1, 1, 1]),
        (75, [39, 15, 3, 6, 12]),
        (100, [40, 26, 5, 10, 19]),
        (999, [40, 30, 20, 20, 30]),
    ],
)
def test_kinds_are_drawn_in_their_shares_until_they_run_out(samples, expected):
    sizes = dict(zip(KINDS, [40, 30, 20, 20, 30], strict=True))
    streams = {kind: iter([[number]] * sizes[kind]) for number, kind in enumerate(KINDS)}
    drawn = Counter(row[0] for row in draw_in_shares(streams, samples))
    assert [drawn[number] for number in range(len(KINDS))] == expected


@pytest.mark.parametrize("data", [None, ["Only prose here."]])
def test_every_kind_is_held_out(run, data):
    held_out = run(data).held_out
    assert list(held_out) == KINDS
    assert [list(map(len, rows)) for rows in held_out.values()] == [[128, 128]] * 5


def test_held_out_text_is_not_in_the_rest_of_the_corpus(run, tokenizer):
    calibration = run(None, samples=10_000, seq_len=100_000)
    everything = "".join(map(tokenizer.decode, calibration.rows))
    for rows in calibration.held_out.values():
        assert not any(tokenizer.decode(row[8:-4]).strip("\ufffd") in everything for row in rows)


def test_a_template_preamble_is_not_what_is_held_out(run, make_tokenizer):
    template = "x" * 64 + "{% for m in messages %}{{ m.content }}{% endfor %}"
    calibration = run(None, make_tokenizer(template=template), seq_len=64)
    assert len(calibration.held_out["dialogue"]) == 2
    assert not any(row in calibration.rows for row in calibration.held_out["dialogue"])


def test_plain_rounding_gets_only_held_out_rows(run):
    calibration = run(None, samples=0)
    assert (calibration.rows, calibration.notes) == ([], [])
    assert calibration.held_out == run(None).held_out


@pytest.mark.parametrize("template", [None, "{{ raise_exception('never') }}", "{% broken", " "])
def test_dialogue_survives_a_missing_or_broken_template(texts, make_tokenizer, template):
    assert "Assistant: " in "".join(texts(None, make_tokenizer(template=template), samples=40))


def test_dialogue_survives_a_template_without_a_system_role(texts, make_tokenizer):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    everything = "".join(texts(None, make_tokenizer(template=template), samples=10_000))
    assert "[user]" in everything
    assert "[system]" not in everything
