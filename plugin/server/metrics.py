"""What /metrics reports."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {
    "running": "Sequences that hold cache blocks",
    "waiting": "Sequences that are queued",
    "num_blocks": "Blocks in the cache",
    "free_blocks": "Blocks that no sequence holds",
    "num_slots": "Slots for the state of recurrent layers",
    "free_slots": "Slots that no sequence holds",
}
_COUNTERS = {
    "steps": "Steps of the model",
    "computed_tokens": "Tokens that went through the model",
    "generated_tokens": "Tokens that were generated",
    "drafted_tokens": "Tokens that were proposed for the model to verify",
    "accepted_tokens": "Those of them that it accepted",
    "preemptions": "Times that a sequence gave up its blocks",
}


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        self._stats = stats
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.errors = Counter("pagedcl_errors", "Requests refused or failed", ["status"], registry=registry)
        self.first_token = Histogram(
            "pagedcl_first_token_seconds",
            "From queueing to a first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "pagedcl_request_seconds", "From queueing to the last token", buckets=_SECONDS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for family, summaries in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, summary in summaries.items():
                if name in stats:  # an encoder has none
                    yield family(f"pagedcl_{name}", summary, value=stats[name])
