"""What Prometheus scrapes."""

from collections.abc import Iterator
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from llama_actors import Timings
from llama_actors.server.catalog import Models

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Series = TypeVar("Series", Counter, Histogram)

_PREFIX = "llama_actors_"
_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_GAUGES = {
    "active": "Sequences or texts being computed.",
    "queued": "Sequences or texts waiting.",
    "kv_cache_bytes": "State in the context.",
    "ram_cache_bytes": "Idle state in RAM.",
    "disk_cache_bytes": "Idle state on disk.",
}
_COUNTERS = {
    "restarts": "Restarts of the model.",
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that were reused.",
    "prefilled_tokens": "Prompt tokens that were computed.",
    "completion_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens drafted by speculation.",
    "accepted_tokens": "Drafted tokens that were kept.",
    "texts": "Texts embedded or ranked.",
    "tokens": "Tokens embedded or ranked.",
    "truncated": "Texts cut to fit.",
}


class Metrics:
    """It has a registry of its own, and no label holds text that a client chose."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._by_model: dict[str, set[tuple[Counter | Histogram, tuple[object, ...]]]] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        labels = ["route", "model", "status"]
        self._requests = Counter(f"{_PREFIX}requests", "Requests ended.", labels, registry=self._registry)
        self._durations = self._histogram("request_seconds", "From arrival to the end.", *labels)
        self._waits = self._histogram("queue_seconds", "Waiting for a slot.", "model")
        self._first_tokens = self._histogram("first_token_seconds", "The wait and the prompt.", "model")

    def count_request(self, route: str, model: str, status: int, seconds: float) -> None:
        self._series(self._requests, model, route, model, status).inc()
        self._series(self._durations, model, route, model, status).observe(seconds)

    def count_reply(self, model: str, timings: Timings) -> None:
        self._series(self._waits, model, model).observe(timings.queue_seconds)
        self._series(self._first_tokens, model, model).observe(timings.queue_seconds + timings.prompt_seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        snapshots = {name: model.stats() for name, model in self._models.items()}
        for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for figure, meaning in meanings.items():
                family = kind(_PREFIX + figure, meaning, labels=["model"])
                for name, stats in snapshots.items():
                    if hasattr(stats, figure):
                        family.add_metric([name], getattr(stats, figure))
                yield family

    def _series(self, metric: Series, model: str, *labels: object) -> Series:
        """Models may come and go for ever, so each new name drops the series of those that have gone."""
        if model not in self._by_model:
            for gone in self._by_model.keys() - {"", *self._models}:
                for old_metric, old_labels in self._by_model.pop(gone):
                    old_metric.remove(*old_labels)
        self._by_model.setdefault(model, set()).add((metric, labels))
        return metric.labels(*labels)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(_PREFIX + name, meaning, labels, buckets=_BUCKETS_SECONDS, registry=self._registry)
