"""A request on its way through the engine: its tokens, where they are cached, and its text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from saliq.core.devices import explain_out_of_memory
from saliq.core.errors import ModelError
from saliq.engine.cache.manager import PageTable
from saliq.engine.detokenizer import Detokenizer, StopStrings
from saliq.engine.media import end_of_pictures, key_of
from saliq.engine.request import Ending, Event, Reply, Request, TokenOutput, end_tokens, listed
from saliq.engine.runners.eager_sequence import EagerSequence
from saliq.engine.sampling import NOT_FINITE, Sampler
from saliq.hf.generation import Rules


class Sequence:
    """`tokens` are the prompt and the reply so far, and the cache holds `num_computed` of them.

    That cache is a `table` of pages, or `eager`'s, or both while the model's own pass reads the
    prompt. If the next token is drawn but still on the device, `pending` is its place there.
    """

    def __init__(
        self,
        request: Request,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None,
        most_context: int,
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.num_computed = 0
        self.table: PageTable | None = None
        self.eager: EagerSequence | None = None
        self.pending: int | None = None
        self.sampler: Sampler | None = None
        self.ending: Ending | Literal["failure", "cancelled"] | None = None
        self.end_of_pictures = end_of_pictures(model.config, request.prompt, request.media)
        self.key = key_of(request.media, request.prompt[: self.end_of_pictures])

        sampling, defaults = request.sampling, model.generation_config
        self._limit = sampling.max_new_tokens or defaults.max_new_tokens
        context_left = min(request.context, most_context) - len(request.prompt)
        self._most_new = min(self._limit or context_left, context_left)
        own_ends = [] if sampling.ignore_eos else end_tokens(model, tokenizer)
        self._ends = [*own_ends, *sampling.stop_token_ids]
        self._stops = StopStrings([*sampling.stop, *listed(defaults.stop_strings)])
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(tokenizer, request.prompt, request.marks)

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) + (self.pending is not None) - self.num_computed

    @property
    def room(self) -> int:
        """How many more tokens it may draw."""
        return len(self.request.prompt) + self._most_new - self.length

    @property
    def generation_settings(self) -> dict[str, Any]:
        own = {"max_new_tokens": self._most_new, "eos_token_id": self._ends or None}
        return self.request.sampling.generation_settings() | own

    def begin(self, rules: Rules) -> None:
        request = self.request
        request.reused = self.num_computed
        self.sampler = Sampler(
            request.sampling, rules, self._ends, request.constraint, request.batch_row
        )

    def append(self, token: int | None, logits: Tensor) -> TokenOutput:
        """`token` was drawn from `logits`, or is `None` if they were not numbers."""
        if token is None:
            raise ModelError(NOT_FINITE)
        assert self.sampler is not None
        request = self.request
        self.tokens.append(token)
        ending = self._ending()
        text = self._text(ending)
        if self._stops.found is not None:
            ending = "stop"
        if ending is None and request.constraint is not None:
            request.constraint.advance(token)
        reply = None
        if ending is not None:
            reply = Reply(tuple(self.tokens[len(request.prompt) :]), ending, self._stops.found)
        output = TokenOutput(token, text, self.sampler.record(token, logits), reply)
        self.ending = ending
        return output

    def _text(self, ending: Ending | None) -> str:
        if self._detokenizer is None:
            return ""
        text = "" if ending == "model" else self._detokenizer.add(self.tokens[-1])
        if ending is not None:
            text += self._detokenizer.pending_text()
        if len(self.tokens) - len(self.request.prompt) > self.request.sampling.min_tokens:
            text = self._stops.add(text, is_last=ending is not None)
        return text

    def _ending(self) -> Ending | None:
        written = len(self.tokens) - len(self.request.prompt)
        if self.tokens[-1] in self._ends:
            return "model"
        if written == self._limit:
            return "limit"
        return "context" if written >= self._most_new else None


class Chunk(NamedTuple):
    """A sequence's part in a pass: its uncomputed tokens before `stop`, and guesses at the next."""

    seq: Sequence
    stop: int
    drafts: tuple[int, ...] = ()


# Is given a sequence's last hidden states, from a column on.
Observer = Callable[[Sequence, int, Tensor], None]


def fail(seqs: Iterable[Sequence], error: Exception, events: list[Event]) -> None:
    """End `seqs`, with `error` as their last event."""
    for seq in seqs:
        if seq.ending is None:
            seq.ending = "failure"
            events.append((seq.request, error))


@contextmanager
def failing(seqs: Iterable[Sequence], events: list[Event]) -> Iterator[None]:
    """An error within this ends `seqs`, and no others."""
    try:
        with explain_out_of_memory("generating"):
            yield
    except Exception as error:
        fail(seqs, error, events)
