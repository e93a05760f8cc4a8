"""Bounds on what the requests in hand may hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from saliq.serving.errors import ApiError


class Quota:
    """For the event loop. A request that is alone may hold more, since no wait would help it."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.used = total, 0
        self._unit = unit

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes so much more. All is given back at the end."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            if amount and self.used > held and self.used + amount > self.total:
                message = f"All {self.total:,} {self._unit} in the queue are taken. Try again soon."
                raise ApiError(429, message, code="queue_full")
            held += amount
            self.used += amount

        try:
            yield take
        finally:
            self.used -= held
