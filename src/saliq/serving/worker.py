"""The thread that runs the model, and the way to it from the event loop."""

import asyncio
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from saliq.engine.core import Engine
from saliq.engine.request import Event, Request, TokenOutput
from saliq.serving.errors import ApiError, as_api_error
from saliq.serving.metrics import Metrics

# A choice's index, and outputs that can be sent as one.
Letter = tuple[int, list[TokenOutput] | ApiError]
Mailbox = asyncio.Queue[Letter]

_IDLE_SECONDS = 0.1
# Writing to a socket costs more than a GPU's token does, so tokens closer than this go together.
_POSTING_SECONDS = 0.02
# The engine shares an interpreter with the sockets. With more replies than this, each is written to
# less often, and a write is one event.
_CROWD = 48


@dataclass(eq=False)
class _Address:
    mailbox: Mailbox
    index: int
    has_begun: bool = False
    unposted: list[TokenOutput] = field(default_factory=list)
    next_post: float = 0.0


class EngineThread:
    """Replies that are unfinished at `deadline`, on the monotonic clock, end with an error."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.deadline = math.inf
        self.running = 0  # Replies, as of the last step.
        self._first_cut = math.inf
        self._engine, self._metrics = engine, metrics
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._addresses: dict[Request, _Address] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextmanager
    def writing(self, requests: Sequence[Request]) -> Iterator[Mailbox]:
        """For the event loop. Leaving the block cancels whatever is unfinished."""
        self._loop = asyncio.get_running_loop()
        mailbox = Mailbox()
        self._orders.put(partial(self._add, requests, mailbox))
        try:
            yield mailbox
        finally:
            for request in requests:
                request.is_cancelled = True
            self._orders.put(partial(self._cancel, requests))

    def run(self, is_needed: Callable[[], bool]) -> None:
        while is_needed():
            self._take_orders()
            self._deliver(self._engine.step() if time.monotonic() < self.deadline else self._cut())
            self.running = len(self._engine.scheduler.running)

    def seconds_since_cut(self) -> float:
        return time.monotonic() - self._first_cut

    def _take_orders(self) -> None:
        with suppress(queue.Empty):
            if self._engine.is_idle:
                self._orders.get(timeout=_IDLE_SECONDS)()
            while True:
                self._orders.get_nowait()()

    def _add(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        for index, request in enumerate(requests):
            self._addresses[request] = _Address(mailbox, index)
            try:
                self._engine.add(request)
            except Exception as error:  # No request may end the thread.
                self._deliver([(request, error)])

    def _cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if self._addresses.pop(request, None):
                self._engine.cancel(request)

    def _cut(self) -> list[Event]:
        self._first_cut = min(self._first_cut, time.monotonic())
        for request in self._addresses:
            self._engine.cancel(request)
        return [(one, ApiError(503, "The server is shutting down.")) for one in self._addresses]

    def _deliver(self, events: list[Event]) -> None:
        """A reply's first and last outputs go at once, and the others when its time has come."""
        now, crowding = time.monotonic(), max(len(self._addresses) / _CROWD, 1)
        letters: list[tuple[Mailbox, Letter]] = []
        written = 0
        for place, (request, outcome) in enumerate(events):
            if request.is_cancelled:
                continue
            address = self._addresses[request]
            if isinstance(outcome, TokenOutput):
                written += 1
                address.unposted.append(outcome)
                if not address.has_begun:
                    address.has_begun = True
                    self._metrics.prompt_tokens.inc(len(request.prompt))
                    self._metrics.cached_tokens.inc(request.reused)
            is_last = isinstance(outcome, Exception) or outcome.reply is not None
            if is_last or now >= address.next_post:
                outputs, address.unposted = address.unposted, []
                # Replies that begin together must not stay in step: a GPU would wait for the burst.
                share = 1 if address.next_post else (place + 1) / len(events)
                address.next_post = now + share * _POSTING_SECONDS * crowding
                runs = [outputs] if crowding > 1 and outputs else [[one] for one in outputs]
                letters += [(address.mailbox, (address.index, run)) for run in runs]
            if isinstance(outcome, Exception):
                letters.append((address.mailbox, (address.index, as_api_error(outcome))))
            if is_last:
                del self._addresses[request]
        self._metrics.generated_tokens.inc(written)
        if letters and self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed, and its clients are gone.
                self._loop.call_soon_threadsafe(_post, letters)


def _post(letters: list[tuple[Mailbox, Letter]]) -> None:
    for mailbox, letter in letters:
        mailbox.put_nowait(letter)
