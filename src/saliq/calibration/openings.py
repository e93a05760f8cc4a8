"""Rows that a model writes: openings from the embedded corpus, and what it makes of them."""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from random import Random

from saliq.calibration import embedded
from saliq.calibration.encoder import Encoder
from saliq.calibration.notes import Notes
from saliq.calibration.samples import ChatSample, Sample, shuffled

# Enough to settle the language and the subject.
_TEXT_TOKENS = 24

Openings = Iterator[list[int]]

# Prose and code seldom say so many tokens twice; a model that is going in circles soon does.
_LOOP_TOKENS = 24


def openings_by_row(
    encoder: Encoder, samples: int, seq_len: int, seed: int, notes: Notes
) -> list[Openings]:
    """For each row, an endless supply of one kind: the next document's, then any at random."""
    encoder.require_tokenizer()
    pools = {kind: _of_kind(kind, encoder, seq_len, seed, notes) for kind in embedded.KINDS}
    drawn, rows = dict.fromkeys(pools, 0), []
    for row in range(samples):
        kind = min(drawn, key=lambda kind: drawn[kind] / embedded.SHARES[kind])
        rows.append(_supply(pools[kind], drawn[kind], Random(f"openings {seed} {row}")))
        drawn[kind] += 1
    return rows


def _supply(pool: list[list[int]], first: int, random: Random) -> Openings:
    yield pool[first % len(pool)]
    while True:
        yield random.choice(pool)


def _until_first_answer(sample: Sample) -> Sample:
    if not isinstance(sample, ChatSample):
        return sample
    roles = [message["role"] for message in sample.messages]
    return ChatSample(sample.messages[: roles.index("assistant")])


def _of_kind(kind: str, encoder: Encoder, seq_len: int, seed: int, notes: Notes) -> list[list[int]]:
    """A question is put whole, if that leaves half the row for the answer."""
    documents = shuffled(embedded.documents(kind).calibration, seed)
    fitted = embedded.fit_to_template(list(map(_until_first_answer, documents)), encoder, notes)
    half, found = max(seq_len // 2, 1), []
    for document, sample in zip(documents, fitted, strict=True):
        start = encoder.opening(sample, seq_len)
        if isinstance(document, ChatSample):
            first, *rest = islice(encoder.pieces(sample, half + len(start)), 2)
            if not rest:
                found.append(start + first)
                continue
            sample = next(m["content"] for m in document.messages if m["role"] == "user")
        found.append(start + next(encoder.pieces(sample, min(_TEXT_TOKENS, half) + len(start))))
    return found


class Draft:
    def __init__(self, openings: Openings, stops: Collection[int], separator: list[int]) -> None:
        self._openings = openings
        self._stops = stops
        self._separator = separator
        self._seen: set[tuple[int, ...]] = set()
        self._own = 0  # tokens since the last opening
        self.dictated = deque(next(openings))
        self.tokens: list[int] = []

    def add(self, drawn: int) -> int:
        """Takes the model's token, unless an opening is under way. Returns what was taken."""
        if self.dictated:
            self.tokens.append(self.dictated.popleft())
            return self.tokens[-1]
        self.tokens.append(drawn)
        self._own += 1
        stretch = tuple(self.tokens[-_LOOP_TOKENS:])
        is_loop = self._own >= _LOOP_TOKENS and stretch in self._seen
        self._seen.add(stretch)
        if is_loop or drawn in self._stops:
            if is_loop:
                self.dictated.extend(self._separator)
            self.dictated.extend(next(self._openings))
            self._own = 0
        return drawn
