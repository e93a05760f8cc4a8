"""Checks on the whole corpus, as the package reads it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import combinations

from saliq.calibration import embedded
from saliq.calibration.samples import ChatSample, Sample

# Characters, since some scripts have no spaces. Shorter stretches recur in any two programs.
_STRETCH = 40
_NEAR_DUPLICATE = 0.15
_LEAK = 0.02


def plain(sample: Sample) -> str:
    if isinstance(sample, ChatSample):
        return "\n".join(message["content"] for message in sample.messages)
    return str(sample)


def texts(held_out: bool) -> dict[str, list[str]]:
    """By kind."""
    found = {kind: embedded.documents(kind) for kind in embedded.KINDS}
    return {
        kind: list(map(plain, documents.held_out if held_out else documents.calibration))
        for kind, documents in found.items()
    }


def _stretches(text: str) -> set[str]:
    text = " ".join(text.casefold().split())
    return {text[start : start + _STRETCH] for start in range(max(len(text) - _STRETCH, 0) + 1)}


def overlaps(documents: list[str]) -> dict[tuple[int, int], float]:
    """For pairs of documents, the share of the shorter one's stretches that the other has too."""
    stretches = list(map(_stretches, documents))
    holders = defaultdict(list)
    for index, own in enumerate(stretches):
        for stretch in own:
            holders[stretch].append(index)
    shared = Counter(pair for indices in holders.values() for pair in combinations(indices, 2))
    return {pair: count / min(len(stretches[i]) for i in pair) for pair, count in shared.items()}


def faults(calibration: Mapping[str, list[str]], held_out: Mapping[str, list[str]]) -> list[str]:
    seen = [text for kind in calibration.values() for text in kind]
    documents = seen + [text for kind in held_out.values() for text in kind]
    found = []
    for (first, second), share in sorted(overlaps(documents).items()):
        is_leak = first < len(seen) <= second
        if share > (_LEAK if is_leak else _NEAR_DUPLICATE):
            fault = "Held-out text is calibrated on" if is_leak else "Near-duplicates"
            names = f"{documents[first][:40]!r} and {documents[second][:40]!r}"
            found.append(f"{fault}: {names} share {share:.0%}.")
    return found
