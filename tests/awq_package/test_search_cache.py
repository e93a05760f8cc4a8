import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from awq._search_cache import (
    SearchCache,
    clamp_weights,
    fold_scales,
    read_cache,
    write_cache,
)
from saliq import ModelError

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
CACHE = GOLDEN / "llmawq_search_cache.pt"


def golden(when):
    tensors = load_file(GOLDEN / "llmawq_search_applied.safetensors")
    return {k.removeprefix(f"{when}."): t.clone() for k, t in tensors.items() if k.startswith(when)}


@pytest.mark.parametrize("transposed", [(), ("fc1", "fc2", "fc3")])
def test_applying_matches_llm_awq(transposed):
    def stored(tensors):
        return tensors | {f"{n}.weight": tensors[f"{n}.weight"].T.contiguous() for n in transposed}

    cache, tensors = read_cache(CACHE), stored(golden("before"))
    divisors = fold_scales(cache.scales, tensors, transposed)
    clamp_weights(cache.clips, tensors, transposed)
    tensors |= {f"{name}.scales": divisor for name, divisor in divisors.items()}
    torch.testing.assert_close(tensors, stored(golden("after")), atol=0, rtol=0)


def test_what_is_written_is_what_llm_awq_wrote(tmp_path):
    write_cache(tmp_path / "new" / "cache.pt", read_cache(CACHE))
    ours, theirs = (torch.load(p, weights_only=True) for p in (tmp_path / "new/cache.pt", CACHE))
    assert list(ours) == ["scale", "clip"]
    for kind, entries in theirs.items():
        assert [entry[:-1] for entry in ours[kind]] == [entry[:-1] for entry in entries]
        assert all(torch.equal(a[-1], b[-1]) for a, b in zip(ours[kind], entries, strict=True))


def test_a_norm_that_adds_one():
    tensors = {"norm.weight": torch.tensor([1.0, 2.0]), "fc.weight": torch.ones(1, 2)}
    fold_scales([("norm", ("fc",), torch.tensor([4.0, 0.5]))], tensors, offset_norms={"norm"})
    assert tensors["norm.weight"].tolist() == [-0.5, 5.0]
    assert tensors["fc.weight"].tolist() == [[4.0, 0.5]]


def test_one_block_is_picked_by_whole_names():
    clips = [(f"layers.{index}.fc", torch.ones(1, 1, 1)) for index in (1, 11)]
    assert [name for name, _ in SearchCache([], clips).within("layers.1").clips] == ["layers.1.fc"]


@pytest.mark.parametrize("replacement", [None, torch.ones(64, 96)])
def test_another_model_is_refused_untouched(replacement):
    tensors = golden("before")
    del tensors["fc3.weight"]
    if replacement is not None:
        tensors["fc3.weight"] = replacement
    with pytest.raises(ModelError, match="do not belong to this model: fc3"):
        fold_scales(read_cache(CACHE).scales, tensors)
    assert torch.equal(tensors["norm.weight"], golden("before")["norm.weight"])


class _Code:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"fc.qweight": torch.ones(2)}, "Expected the lists"),
        ({"scale": [("a", ("b",))], "clip": []}, "A scale in"),
        ({"scale": [("a", ("b",), torch.ones(1).expand(1 << 40))], "clip": []}, "A scale in"),
        ({"scale": [("a", ("b",), torch.zeros(2))], "clip": []}, "not positive"),
        ({"scale": [], "clip": [("a", torch.full((1, 1, 1), torch.nan))]}, "negative or NaN"),
        (_Code(), "never run"),
    ],
)
def test_bad_files(tmp_path, content, message):
    torch.save(content, tmp_path / "cache.pt")
    with pytest.raises(ModelError, match=message):
        read_cache(tmp_path / "cache.pt")
