"""Starting and stopping."""

import copy
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import uvicorn

from saliq.core.errors import ResourceError, SaliqError
from saliq.core.files import format_bytes
from saliq.engine.cache.manager import CacheSettings, affordable_bytes
from saliq.engine.core import Engine
from saliq.engine.detokenizer import TokenBytes
from saliq.engine.drafting import Drafter
from saliq.engine.prompt import Prompter
from saliq.engine.request import end_tokens
from saliq.engine.runners.fused import fast_path
from saliq.serving import limits
from saliq.serving.access import is_loopback
from saliq.serving.app import build_app
from saliq.serving.exchange import Services
from saliq.serving.listening import drop_stalled_connections
from saliq.serving.metrics import Metrics
from saliq.serving.prompts import Prompts
from saliq.serving.quota import Quota
from saliq.serving.worker import EngineThread

# After the deadline, clients have this long to take their error.
_FAREWELL_SECONDS = 3
_SPELLED_TOKENS = 4096
_WIDE_BATCH, _NARROW_BATCH = 256, 16
# Longer than clients keep idle connections, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class ServerSettings:
    """The model is listed under the first of `names`. `None` leaves a size to the server."""

    names: tuple[str, ...]
    context: int
    max_batch: int | None
    max_queue: int
    drain_seconds: float
    api_key: str | None = None
    cache_bytes: int | None = None
    is_fp8: bool = False
    queue_bytes: int = limits.QUEUE_BYTES
    send_seconds: float = limits.SEND_SECONDS


class Server:
    """`context` is the one asked for, or less if the KV cache cannot hold that."""

    def __init__(
        self,
        listener: socket.socket,
        model: Any,
        prompter: Prompter,
        settings: ServerSettings,
        drafter: Drafter | None = None,
    ) -> None:
        # A processor changes its tokenizer's settings as it works, so other threads use a copy.
        tokenizer = copy.deepcopy(prompter.tokenizer)
        vocabulary = model.config.get_text_config().vocab_size
        self.engine = _engine(model, tokenizer, settings, drafter)
        self.context = min(settings.context, self.engine.most_context)
        self.is_local = is_loopback(listener.getsockname()[0])
        metrics = Metrics()
        ends = end_tokens(model, tokenizer)
        worker = EngineThread(self.engine, metrics)
        places = Quota(self.engine.runner.max_batch + settings.max_queue, "places")
        memory = Quota(settings.queue_bytes, "bytes")
        # From the places, which are up to date while the engine is at a long step.
        metrics.running.set_function(lambda: worker.running)
        metrics.waiting.set_function(lambda: max(0, places.used - worker.running))
        metrics.queue_bytes.set_function(lambda: memory.used)
        metrics.watch(self.engine)
        self._services = Services(
            Prompts(prompter, settings.names, self.context, vocabulary, ends),
            worker,
            places,
            memory,
            metrics,
            ThreadPoolExecutor(1, "saliq-reader"),
            lru_cache(_SPELLED_TOKENS)(TokenBytes(tokenizer)),
            settings.send_seconds,
        )
        drop_stalled_connections(listener, 2 * settings.send_seconds)
        config = uvicorn.Config(
            build_app(self._services, settings.api_key, self.is_local),
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._listener, self._drain_seconds = listener, settings.drain_seconds

    def run(self) -> None:
        """Serve until stopped. The model stays on this thread, which has its pool of workers."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), daemon=True)
        worker = self._services.worker
        thread.start()
        try:
            worker.run(lambda: thread.is_alive() and not self._is_overdue())
        finally:
            self._services.reader.shutdown(wait=False, cancel_futures=True)
        if worker.deadline == math.inf:
            raise SaliqError("The HTTP server stopped by itself. Its log says why.")

    def stop(self) -> None:
        """Take no more requests, and finish those in hand. A second call cuts them short."""
        worker = self._services.worker
        worker.deadline = time.monotonic() + (0 if self._http.should_exit else self._drain_seconds)
        self._http.should_exit = True

    def _is_overdue(self) -> bool:
        return self._services.worker.seconds_since_cut() > _FAREWELL_SECONDS


def _engine(
    model: Any, tokenizer: Any, settings: ServerSettings, drafter: Drafter | None
) -> Engine:
    path = fast_path(model)
    # Only pages are counted as memory, and a wider batch makes a CPU no faster.
    is_wide = path is not None and not path.layout.has_opaque_states and model.device.type == "cuda"
    max_batch = settings.max_batch or (_WIDE_BATCH if is_wide else _NARROW_BATCH)
    size = affordable_bytes(model.device) if settings.cache_bytes is None else settings.cache_bytes
    engine = Engine(model, tokenizer, max_batch, CacheSettings(size, settings.is_fp8), drafter)
    if engine.most_context < 2:
        raise ResourceError(
            f"A KV cache of {format_bytes(size)} is too small for one request. "
            "Free some memory, or give a larger --kv-cache-memory."
        )
    if path is not None:
        path.warm_up(max_batch, engine.scheduler.max_tokens, settings.is_fp8)
    if model.device.type == "cuda":
        torch.cuda.empty_cache()  # Stacking experts leaves as much again as they take.
    return engine
