"""The gateway's Prometheus metrics."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.replicas = Gauge("tdml_serving_replicas", "Connected replicas.", registry=registry)
        self.queued_requests = Gauge(
            "tdml_serving_queued_requests", "Requests that wait for a batch.", registry=registry
        )
        self.batches_in_flight = Gauge(
            "tdml_serving_batches_in_flight", "Batches at replicas.", registry=registry
        )
        self.overdue_batches = Counter(
            "tdml_serving_overdue_batches",
            "Batches that took so long that another replica was asked too, if there was one.",
            ["replica"],
            registry=registry,
        )
        requests = Histogram(
            "tdml_serving_request_seconds",
            "Inference requests. The status 499 means that the caller left.",
            ["status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._requests_with = cache(requests.labels)
        self._batches = Histogram(
            "tdml_serving_batch_seconds",
            "Batches sent to replicas.",
            ["replica", "outcome"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._batch_rows = Histogram(
            "tdml_serving_batch_rows",
            "Rows in a batch that a replica answered.",
            buckets=[2**power for power in range(11)],
            registry=registry,
        )

    def observe_request(self, status: int, seconds: float) -> None:
        self._requests_with(status).observe(seconds)

    def observe_batch(self, replica: str, outcome: str, rows: int, seconds: float) -> None:
        self._batches.labels(replica, outcome).observe(seconds)
        if outcome in ("answered", "unused"):
            self._batch_rows.observe(rows)
