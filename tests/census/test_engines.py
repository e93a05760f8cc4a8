import pytest

from census.engines import group_of
from census.tables import with_engines

STOPS, WRONG = "stops: no kernel", "wrong: off by 0.400"


def row(vllm, transformers, in_float="right", announced=(), type="llama"):
    expected = {engine: engine not in announced for engine in ("vllm", "transformers")}
    outcomes = {"vllm": vllm, "transformers": transformers, "vllm_in_float": in_float}
    return {"type": type, "format": "awq", "expected": expected} | outcomes


@pytest.mark.parametrize(
    ("given", "group"),
    [
        (row("right", "right"), "both"),
        (row("right", STOPS, announced=["transformers"]), "vllm"),
        (row("right", STOPS), "failed"),
        (row("right", WRONG, announced=["transformers"]), "failed"),
        (row(STOPS, "right", in_float=STOPS), "unjudged"),
        (row(STOPS, WRONG, in_float=STOPS), "failed"),
        (row(STOPS, "right", announced=["vllm"]), "foretold"),
        (row(STOPS, "right"), "failed"),
        (row(WRONG, "right", announced=["vllm"]), "failed"),
        ({"type": "rwkv", "skipped": "saliq refuses it"}, "skipped"),
    ],
)
def test_only_what_is_right_or_announced_escapes_the_failures(given, group):
    assert group_of(given) == group


def test_the_page_counts_and_names_every_type():
    rows = [row("right", "right", type=name) for name in ("gemma", "qwen3")]
    rows += [row(WRONG, "right", type="opt"), {"type": "rwkv", "skipped": "saliq refuses it"}]
    page = with_engines("Before\n<!-- census: engines -->\nStale\n<!-- end -->\nAfter\n", rows)
    assert page.startswith("Before\n") and page.endswith("<!-- end -->\nAfter\n")
    assert "Stale" not in page
    assert "| Right in both engines | 2 |" in page and "- awq: `gemma`, `qwen3`" in page
    assert f"| `opt` | awq | {WRONG} | right |" in page
    assert "- saliq refuses it: `rwkv`" in page
