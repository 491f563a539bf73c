"""Prometheus metrics, gathered at each scrape. No label names a guest, a port or a network."""

import contextlib
import itertools
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from doorstep import __version__
from doorstep.agent import report
from doorstep.agent.timings import Histogram
from doorstep.common.contracts.table import Json
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.health import probe
from doorstep.common.health.examination import Examination
from doorstep.common.system.state import StateDirectory

if TYPE_CHECKING:
    from doorstep.agent.loop import Agent

# Each probe leaves a line in Nova's log, and every host sends them.
_PROBE_SECONDS, _PROBE_AGAIN_SECONDS = 900.0, 10.0
_STATUS_CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx", "other")
# The values of the labels, then the sample's own.
Samples = Iterable[Sequence[Any]]


class Metrics:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._probed: tuple[str, float, Trouble | None] = "", 0.0, None

    def answer(self, connection: socket.socket) -> None:
        metrics = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                if self.path.partition("?")[0] != "/metrics":
                    self.send_error(404, "See /metrics")
                    return
                body = generate_latest(metrics)
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: Any) -> None:
                pass

        Handler(connection, ("", 0), None)  # type: ignore[arg-type]

    def collect(self) -> Iterator[Metric]:
        agent = self._agent
        seen = Examination(agent.inputs.settings, lambda: report.describe(agent.progress), self._check_secret)
        yield from _health(seen.report)
        yield from self._loop()
        yield from _traffic(seen)
        yield from _backends(seen.report)
        yield from _responder(seen)

    def _check_secret(self, directory: StateDirectory, secret: str) -> Trouble | None:
        probed_with, due, trouble = self._probed
        if secret != probed_with or time.monotonic() >= due:
            trouble = probe.check_secret(directory, secret)
            self._probed = secret, time.monotonic() + (_PROBE_AGAIN_SECONDS if trouble else _PROBE_SECONDS), trouble
        return trouble

    def _loop(self) -> Iterator[Metric]:
        timings, reconciler = self._agent.timings, self._agent.reconciler
        yield _histogram("port_ready_seconds", "From first seeing a port to serving it.", timings.time_to_ready)
        yield _histogram("reconcile_seconds", "Time taken by each reconcile.", timings.reconcile)
        yield _counter("reconcile_errors", "Reconciles in which a step failed.", ["step"], dict(timings.errors).items())
        idle = time.monotonic() - timings.last_turn
        yield _gauge("loop_age_seconds", "Time since the agent's loop last turned.", [], [[idle]])
        starts = [(each.program.name, each.starts) for each in (reconciler.proxy.service, reconciler.responder.service)]
        yield _counter("process_starts", "Times that the agent started a process.", ["process"], starts)
        yield _counter("proxy_reloads", "Times that the agent reloaded HAProxy.", [], [[reconciler.proxy.reloads]])


def _health(found: Json) -> Iterator[Metric]:
    yield _gauge("info", "The version and driver.", ["version", "driver"], [(__version__, found["driver"] or "", 1)])
    yield _gauge("healthy", "1 when `doorstep status` would exit 0.", [], [[found["healthy"]]])
    codes = sorted({each["code"] for each in found["troubles"]})
    yield _gauge("trouble", "1 for each kind of trouble that is present.", ["code"], [(code, 1) for code in codes])
    states = ["ready" if port["ready"] else "pending" if "slots" in port else "skipped" for port in found["ports"]]
    counts = [(name, states.count(name)) for name in ("ready", "pending", "skipped")]
    yield _gauge("ports", "Local ports, by state.", ["state"], counts)
    yield _gauge("networks", "Networks with a local port.", [], [[len(found["networks"])]])


def _traffic(seen: Examination) -> Iterator[Metric]:
    names = {"metadata": ("metadata", "80")} | {each["listener"]: _labels(each) for each in seen.report["channels"]}
    fronts = [(names[r["pxname"]], r) for r in seen.statistics if r["svname"] == "FRONTEND" and r["pxname"] in names]
    labels = ["channel", "port"]
    answers = [
        (*name, kind, row[f"hrsp_{kind}"]) for name, row in fronts if row["mode"] == "http" for kind in _STATUS_CLASSES
    ]
    yield _counter("requests", "HTTP requests answered, by class of status.", [*labels, "status"], answers)
    yield _counter("connections", "TCP connections from guests.", labels, [(*n, r["conn_tot"]) for n, r in fronts])
    yield _gauge("open_connections", "TCP connections now open.", labels, [(*n, r["scur"]) for n, r in fronts])
    denied = [(*name, int(row["dcon"] or 0) + int(row["dses"] or 0)) for name, row in fronts]
    yield _counter("refused_connections", "TCP connections with no grant, or over a limit.", labels, denied)
    volumes = [(*n, way, r[key]) for n, r in fronts for way, key in (("from_guests", "bin"), ("to_guests", "bout"))]
    yield _counter("bytes", "Bytes carried over TCP.", [*labels, "direction"], volumes)

    names["responder" if not seen.report["nova"] else "nova"] = names.pop("metadata")
    backs = [(names[r["pxname"]], r) for r in seen.statistics if r["svname"] == "BACKEND" and r["pxname"] in names]
    phases = (("queue", "qtime"), ("connect", "ctime"), ("response", "rtime"))
    times = [(*name, phase, int(row[key] or 0) / 1000) for name, row in backs for phase, key in phases]
    yield _gauge("latency_seconds", "Mean time in each phase, over the last 1024 requests.", [*labels, "phase"], times)
    yield _gauge("queued_requests", "Requests waiting for a backend.", labels, [(*n, r["qcur"]) for n, r in backs])
    with contextlib.suppress(HostError):
        throttled = [(action, seen.master.counter(action)) for action in ("delayed", "refused")]
        yield _counter("throttled_requests", "Metadata requests over a port's limit.", ["action"], throttled)


def _backends(found: Json) -> Iterator[Metric]:
    services = [(("metadata", "80"), found["nova"]), *((_labels(each), each["backends"]) for each in found["channels"])]
    # Two names can have one address.
    states = {
        (*name, each["address"]): each["up"] for name, all_ in services for each in all_ if each.get("up") is not None
    }
    samples = [(*key, up) for key, up in states.items()]
    yield _gauge("backend_up", "1 for a backend that passes its checks.", ["channel", "port", "backend"], samples)


def _responder(seen: Examination) -> Iterator[Metric]:
    if not seen.counters:
        return
    yield _gauge("long_polls", "Requests waiting for a change.", [], [[seen.counters["waiting"]]])
    udp = seen.counters["udp"]
    relays = [(_labels(each), udp[each["listener"]]) for each in seen.report["channels"] if each["listener"] in udp]
    labels = ["channel", "port"]
    yield _gauge("udp_flows", "UDP flows now open.", labels, [(*name, each["flows"]) for name, each in relays])
    fates = [(*name, fate, each[fate]) for name, each in relays for fate in ("to_backends", "to_guests", "refused")]
    yield _counter("udp_datagrams", "UDP datagrams, by what became of them.", [*labels, "fate"], fates)
    evicted = [(*name, each["evicted"]) for name, each in relays]
    yield _counter("udp_evictions", "UDP flows ended to keep a port within its limit.", labels, evicted)


def _labels(channel: Json) -> tuple[str, str]:
    """A name alone is not unique: the file and the API can both use it."""
    return channel["name"], f"{channel['port']}{'/udp' if channel['protocol'] == 'udp' else ''}"


def _gauge(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"doorstep_{name}", meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"doorstep_{name}", meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for *labels, value in samples:
        family.add_metric(labels, float(value or 0))
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(list(histogram.counts)), strict=True))
    return HistogramMetricFamily(f"doorstep_{name}", meaning, buckets=buckets, sum_value=histogram.total)
