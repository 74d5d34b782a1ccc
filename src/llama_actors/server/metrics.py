"""What Prometheus scrapes from the server: its HTTP requests, and the models' own statistics."""

from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from llama_actors.generation.timing import BOUNDS_SECONDS
from llama_actors.metrics import PREFIX, Collector
from llama_actors.server.catalog import Models

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    """It has a registry of its own, and no label holds text that a client chose."""

    def __init__(self) -> None:
        self._by_model: dict[str, set[tuple[object, ...]]] = {}
        self._registry = CollectorRegistry()
        labels = ["route", "model", "status"]
        self._requests = Counter(f"{PREFIX}requests", "Requests ended.", labels, registry=self._registry)
        self._durations = Histogram(
            f"{PREFIX}request_seconds",
            "From arrival to the end.",
            labels,
            buckets=BOUNDS_SECONDS,
            registry=self._registry,
        )

    def watch(self, models: Models) -> None:
        self._registry.register(Collector(models))

    def count_request(
        self, route: str, model: str, status: int, seconds: float, served: Collection[str]
    ) -> None:
        """Models may come and go for ever, so each new name drops the series of those that have gone."""
        if model not in self._by_model:
            for gone in self._by_model.keys() - {"", *served}:
                for labels in self._by_model.pop(gone):
                    self._requests.remove(*labels)
                    self._durations.remove(*labels)
        self._by_model.setdefault(model, set()).add(labels := (route, model, status))
        self._requests.labels(*labels).inc()
        self._durations.labels(*labels).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)
