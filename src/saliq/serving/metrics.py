"""What Prometheus can read at /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from saliq.engine.core import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "saliq_requests",
            "Requests for text, by how they ended. Status 499 means that the client left.",
            ("path", "status"),
            registry=registry,
        )
        self.prompt_tokens = Counter("saliq_prompt_tokens", "Tokens in prompts.", registry=registry)
        self.cached_tokens = Counter(
            "saliq_cached_tokens", "Prompts' tokens that were cached already.", registry=registry
        )
        self.generated_tokens = Counter(
            "saliq_generated_tokens", "Tokens written.", registry=registry
        )
        self.running = Gauge("saliq_running_replies", "Replies being written.", registry=registry)
        self.waiting = Gauge("saliq_waiting_replies", "Replies in the queue.", registry=registry)
        self.queue_bytes = Gauge(
            "saliq_queue_bytes", "Bodies and pixels of the requests in hand.", registry=registry
        )
        self.first_token_seconds = Histogram(
            "saliq_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.request_seconds = Histogram(
            "saliq_request_seconds",
            "From a request's arrival to the end of its answer, if it succeeds.",
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, engine: Engine) -> None:
        self.registry.register(_EngineCollector(engine))


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        for name, meaning, value in (
            (
                "preemptions",
                "Replies that gave way, to be read again.",
                engine.scheduler.num_preemptions,
            ),
            ("drafted_tokens", "Tokens guessed ahead.", engine.num_drafted),
            ("accepted_tokens", "Guesses that were right.", engine.num_accepted),
        ):
            yield CounterMetricFamily(f"saliq_{name}", meaning, value)
        if engine.runner.fused is not None:
            kv_cache = engine.runner.fused.kv_cache
            pages = GaugeMetricFamily(
                "saliq_kv_cache_pages", "The KV cache's pages.", labels=["state"]
            )
            pages.add_metric(["held"], kv_cache.num_held)
            pages.add_metric(["idle"], kv_cache.num_idle)
            pages.add_metric(["free"], kv_cache.available - kv_cache.num_idle)
            yield pages
