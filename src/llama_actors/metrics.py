"""Models' statistics for Prometheus. It needs the `metrics` extra."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from llama_actors import Embedder, Model, ModelManager, Stats
from llama_actors.extras import needing_extra

with needing_extra("metrics"):
    from prometheus_client import Metric
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

__all__ = ["Collector"]

PREFIX = "llama_actors_"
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
    "encoded_tiles": "Tiles of images that were encoded.",
    "texts": "Texts embedded or ranked.",
    "tokens": "Tokens embedded or ranked.",
    "truncated": "Texts cut to fit.",
}
_HISTOGRAMS = {
    "turn_seconds": "Waiting behind a session's earlier turns.",
    "prepare_seconds": "Making the prompt and any grammar.",
    "queue_seconds": "Waiting for a slot.",
    "prompt_seconds": "Computing the prompt.",
    "generation_seconds": "Generating.",
    "tool_seconds": "Running tools.",
    "store_seconds": "Committing a turn.",
    "first_token_seconds": "From the call to the first token.",
    "total_seconds": "From the call to its end.",
}


class Collector:
    """A `prometheus_client` collector of each model's `stats()`, labelled with its name.

    It reads `models` afresh at each scrape, which may come from any thread.

    Example:
        prometheus_client.REGISTRY.register(Collector({"chat": model}))
    """

    def __init__(self, models: Mapping[str, Model | Embedder] | ModelManager) -> None:
        if not isinstance(models, Mapping | ModelManager):
            raise TypeError(f"models must be a dict of open models by name, not {type(models).__name__}")
        self._models = models

    def collect(self) -> Iterator[Metric]:
        """A registry calls this."""
        models = self._models.loaded if isinstance(self._models, ModelManager) else dict(self._models)
        snapshots = {name: model.stats() for name, model in models.items()}
        for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for figure, meaning in meanings.items():
                family = kind(PREFIX + figure, meaning, labels=["model"])
                for name, stats in snapshots.items():
                    if hasattr(stats, figure):
                        family.add_metric([name], getattr(stats, figure))
                yield family
        yield from _of_requests({name: each for name, each in snapshots.items() if isinstance(each, Stats)})
        if isinstance(manager := self._models, ModelManager):
            yield GaugeMetricFamily(
                f"{PREFIX}memory_bytes", "Counted against the budget.", manager.memory_bytes
            )


def _of_requests(snapshots: Mapping[str, Stats]) -> Iterator[Metric]:
    replies = CounterMetricFamily(
        f"{PREFIX}replies", "Requests to generate, ended.", labels=["model", "result"]
    )
    for name, stats in snapshots.items():
        for result, count in stats.results.items():
            replies.add_metric([name, result], count)
    yield replies
    for figure, meaning in _HISTOGRAMS.items():
        family = HistogramMetricFamily(PREFIX + figure, meaning, labels=["model"])
        for name, stats in snapshots.items():
            histogram = stats.latencies[figure]
            bounds = [*(str(float(bound)) for bound in histogram.bounds_seconds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([name], buckets, histogram.sum_seconds)
        yield family
