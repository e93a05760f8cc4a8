"""Meeting the other ranks of this attempt, in a store that torchrun keeps across restarts.

Dead ranks' addresses are still in it. The count of restarts cannot name an attempt, since each
machine counts only the failures that it saw itself. So the leader makes up a name, and each rank
asks for it with a ticket that no earlier answer can match.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from saliq.core.errors import TeamError

_SECONDS_BETWEEN_LOOKS = 0.05


def store_of_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """A part of `store` that is empty, and the same on every rank."""
    desk = dist.PrefixStore("saliq", store)
    attempt = _name_attempt(desk, size, patience) if rank == 0 else _ask_for_attempt(desk, rank)
    return dist.PrefixStore(attempt, desk)


def _name_attempt(desk: dist.Store, size: int, patience: timedelta) -> str:
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    missing = list(range(1, size))
    while missing:
        if time.monotonic() > deadline:
            raise TeamError(f"Rank {missing[0]} did not join the job within {patience}.")
        for rank in missing:
            ticket = desk.get(f"ticket/{rank}").decode()
            desk.set(f"answer/{ticket}", attempt)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        missing = [rank for rank in missing if not desk.check([f"{attempt}/joined/{rank}"])]
    return attempt


def _ask_for_attempt(desk: dist.Store, rank: int) -> str:
    ticket = uuid.uuid4().hex
    desk.set(f"ticket/{rank}", ticket)
    attempt = desk.get(f"answer/{ticket}").decode()
    desk.set(f"{attempt}/joined/{rank}", "")
    return attempt
