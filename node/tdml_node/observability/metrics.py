"""A daemon's /metrics and /healthz. Each figure is read on demand from its ledger or process."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import psutil
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    generate_latest,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from tdml.core import TdmlError
from tdml_node.observability.earnings import earnings_of
from tdml_node.runtime.endpoints import split_endpoint

if TYPE_CHECKING:
    from tdml_node.runtime.host import Host

_TOLERATED_OUTAGE_SECONDS = 15

_log = logging.getLogger(__name__)


class Monitor(Collector):
    """Set `host` once it has registered. Until then the daemon counts as starting."""

    def __init__(self, *, shows_usage: bool = True) -> None:
        """The time and memory that it uses would tell of a member's rows."""
        self._shows_usage = shows_usage
        self.host: Host | None = None
        self._server: WSGIServer | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if shows_usage:
            ProcessCollector(registry=self._registry)

    def listen(self, bind: str) -> str:
        """Begin to answer, and return the URL."""
        host, port = split_endpoint(bind, "--metrics")
        if port is None:
            raise TdmlError(f"--metrics needs a port too, such as {host}:9100.")
        try:
            self._server, _ = start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            raise TdmlError(
                f"Cannot serve metrics on {bind}: {error.strerror}. Give another --metrics."
            ) from None
        self._server.RequestHandlerClass = _Handler
        self._server.set_app(self._answer)
        url = f"http://{host}:{self._server.server_address[1]}"
        _log.info("Metrics are at %s/metrics.", url)
        return url

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def status(self) -> str:
        if self.host is None:
            return "starting"
        cut_off = _outage_seconds(self.host) > _TOLERATED_OUTAGE_SECONDS
        return "chain-unreachable" if cut_off else "ok"

    def collect(self) -> Iterator[Metric]:
        yield _gauge("healthy", "1 while /healthz answers 200.", self.status() == "ok")
        if self._shows_usage:
            yield from _children()
        if self.host is None:
            return
        node, ledgers = self.host.nodes[-1], [each.watch.ledger for each in self.host.nodes]
        labels = {"address": node.address, "role": str(node.settings.role)}
        yield InfoMetricFamily("tdml_node", "Which node this is.", labels)
        currency = node.contracts.currency
        labels = {"symbol": currency.symbol, "decimals": str(currency.decimals)}
        yield InfoMetricFamily("tdml_node_currency", "The `_wei` figures count its units.", labels)
        outage = _outage_seconds(self.host)
        yield _gauge("chain_outage_seconds", "How long the chain has been out of reach.", outage)
        own = earnings_of(ledgers, node.address)
        yield _gauge("running_jobs", "Jobs in which it has a seat, or judges.", own.running_jobs)
        yield _gauge("stake_wei", "Staked, with what is locked.", own.stake)
        yield _gauge("locked_wei", "Locked: stake that is held as bonds.", own.locked)
        yield _gauge("balance_wei", "Withdrawable now.", own.balance)
        yield _gauge("earned_wei", "Earned: wages and fees that have been paid.", own.earned)
        yield _gauge("pending_wei", "Pending: what unsettled jobs owe it.", own.pending)
        yield _gauge("slashed_wei", "Slashed: what its bonds have lost.", own.slashed)
        yield _gauge(
            "history_complete",
            "0 if it began behind a pruned RPC node: earned, slashed and verdicts then lack jobs.",
            all(ledger.baseline_block is None for ledger in ledgers),
        )
        verdicts = CounterMetricFamily(
            "tdml_node_verdicts", "Verdicts on its rounds.", labels=["verdict"]
        )
        for verdict, count in own.verdicts.items():
            verdicts.add_metric([verdict.value], count)
        yield verdicts

    def _answer(self, request: dict[str, Any], respond: Any) -> list[bytes]:
        match request["PATH_INFO"].rstrip("/"):
            case "/metrics":
                code, kind, body = "200 OK", CONTENT_TYPE_LATEST, generate_latest(self._registry)
            case "/healthz":
                code = "200 OK" if (status := self.status()) == "ok" else "503 Service Unavailable"
                kind, body = "application/json", json.dumps({"status": status}).encode()
            case _:
                code, kind, body = "404 Not Found", "text/plain", b"Try /metrics or /healthz.\n"
        respond(code, [("Content-Type", kind)])
        return [body]


class _Handler(WSGIRequestHandler):
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # or each caller that falls silent prints a traceback
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)


def _outage_seconds(host: "Host") -> float:
    return max(node.watch.outage_seconds for node in host.nodes)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tdml_node_{name}", meaning, float(value))


def _children() -> Iterator[Metric]:
    """The arithmetic happens in workers, which the standard process figures leave out."""
    resident_bytes, cpu_seconds = 0, 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            resident_bytes += child.memory_info().rss
            cpu_seconds += sum(child.cpu_times()[:4])  # its own, and those of workers that ended
    yield _gauge("worker_memory_bytes", "Resident, summed over workers.", resident_bytes)
    yield CounterMetricFamily("tdml_node_worker_cpu_seconds", "Spent by workers.", cpu_seconds)
