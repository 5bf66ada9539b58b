"""Prometheus metrics. The chain's figures come from the read model when they are asked for."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tdml.protocol.terms import Verdict
from tdml_node.api import views
from tdml_node.api.feed import Feed
from tdml_node.api.indexer import Indexer


class Metrics(Collector):
    def __init__(self, indexer: Indexer, feed: Feed) -> None:
        self._indexer = indexer
        self._feed = feed
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._requests = Histogram(
            "tdml_api_request_seconds",
            "Time until an answer began.",
            ["route", "status"],
            buckets=(0.005, 0.025, 0.1, 0.5, 2.5),
            registry=self.registry,
        )

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        read_model = self._indexer.read_model
        totals, live = views.overview(read_model), self._feed.status().health == "live"
        verdicts = {
            verdict.value: sum(each.verdicts[verdict] for each in read_model.totals.values())
            for verdict in Verdict
        }
        yield GaugeMetricFamily("tdml_index_live", "1 while in step with the chain.", int(live))
        yield GaugeMetricFamily("tdml_index_block", "The last block indexed.", read_model.block)
        yield CounterMetricFamily("tdml_index_reorgs", "Reorgs followed.", self._indexer.reorgs)
        yield GaugeMetricFamily("tdml_api_streams", "Open event streams.", self._feed.streams)
        # Gauges, since a reorg can lower any of them.
        yield _by("tdml_jobs", "Jobs.", "status", totals.jobs)
        yield _by("tdml_nodes", "Registered nodes.", "role", totals.nodes)
        yield _by("tdml_events", "Ledger entries.", "kind", totals.events)
        yield _by("tdml_verdicts", "Verdicts, before any appeal.", "verdict", verdicts)
        yield GaugeMetricFamily("tdml_staked_wei", "Staked by all nodes.", float(totals.staked))
        yield GaugeMetricFamily("tdml_escrow_wei", "Unsettled budgets.", float(totals.escrow))
        yield GaugeMetricFamily("tdml_paid_wei", "Earned by all nodes.", float(totals.earned))
        yield GaugeMetricFamily("tdml_pending_wei", "Pending for all nodes.", float(totals.pending))
        yield GaugeMetricFamily(
            "tdml_withdrawable_wei", "Withdrawable by all nodes.", float(totals.withdrawable)
        )
        yield GaugeMetricFamily("tdml_slashed_wei", "Slashed of all bonds.", float(totals.slashed))
        yield GaugeMetricFamily("tdml_burnt_wei", "Bonds burnt.", float(totals.burnt))


def _by(name: str, description: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
