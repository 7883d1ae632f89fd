"""Prometheus metrics. The acceptance rate and tokens per pass are observed once per choice."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from usd.api.output_processor import Completion

_COUNTER_DESCRIPTIONS = {  # Keyed by `Stats` field, which is also the metric name.
    "tokens": "Generated tokens",
    "passes": "Target forward passes, counted once per choice in the batch",
    "drafted": "Draft tokens verified by the target",
    "accepted": "Draft tokens accepted by the target",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens found in the prefix cache",
}
_LATENCY_BUCKETS = [0.025 * 2**exponent for exponent in range(14)]
_RATE_BUCKETS = [tenths / 10 for tenths in range(11)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="usd", registry=self.registry)
        histogram = partial(Histogram, namespace="usd", registry=self.registry)
        counter = partial(Counter, namespace="usd", registry=self.registry)
        self.queue_length = gauge("queue_length", "Waiting and running choices")
        self.first_token_seconds = histogram(
            "first_token_seconds", "Time from arrival to first token", buckets=_LATENCY_BUCKETS
        )
        self._tokens_per_pass = histogram(
            "tokens_per_pass", "Tokens per target pass", buckets=(1, 1.5, 2, 2.5, 3, 4, 6, 10)
        )
        self._acceptance = histogram("acceptance", "Draft acceptance rate", buckets=_RATE_BUCKETS)
        self._choices = counter("choices", "Finished choices", ["reason"])
        self._totals = {name: counter(name, text) for name, text in _COUNTER_DESCRIPTIONS.items()}

    def record_completion(self, completion: Completion) -> None:
        stats = completion.stats
        self._choices.labels(completion.finish_reason).inc()
        for name, counter in self._totals.items():
            counter.inc(getattr(stats, name))
        if stats.passes:
            self._tokens_per_pass.observe(stats.tokens_per_pass)
        if stats.drafted:
            self._acceptance.observe(stats.accepted / stats.drafted)
