"""Serve Prometheus metrics, and gather most at each scrape. No label names a guest, a port or a network."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from doorstep import __version__
from doorstep.agent import report
from doorstep.agent.health.usage import UsageTotals
from doorstep.agent.reconciler import Outcome
from doorstep.common.contracts import proxy
from doorstep.common.contracts.guards import AUDITED, Guard
from doorstep.common.contracts.report import ChannelReport, Status
from doorstep.common.contracts.table import Usage
from doorstep.common.errors import HostError
from doorstep.health import frames
from doorstep.health.examination import Examination

LOG = logging.getLogger(__name__)
_BIND_AGAIN_SECONDS, _CLIENT_SECONDS = 30.0, 3.0
_TOTALS = "FRONTEND", "BACKEND"
_STATUS_CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx", "other")
# Each sample has the values of its labels, and then its own.
Samples = Iterable[Sequence[Any]]


class Metrics(Collector):
    def __init__(self, current: Callable[[], report.Progress], examine: Callable[[], Examination]) -> None:
        self.last_turn = time.monotonic()
        self._current, self._examine = current, examine
        self._usage = UsageTotals()
        self._ready: set[str] = set()
        self._pending_since: dict[str, float] = {}
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        own: dict[str, Any] = {"namespace": "doorstep", "registry": self._registry}
        self._time_to_ready = prometheus_client.Histogram(
            "port_ready_seconds",
            "From first seeing a port to serving it.",
            buckets=(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
            **own,
        )
        self._reconcile_time = prometheus_client.Histogram(
            "reconcile_seconds",
            "Time taken by each reconcile.",
            buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
            **own,
        )
        self._errors = prometheus_client.Counter(
            "reconcile_errors", "Reconciles in which a step failed.", ["step"], **own
        )

    def serve(self, address: tuple[str, int], is_retry: bool = False) -> None:
        """Guests matter more than metrics, so an address that cannot be used is only tried again later."""
        try:
            server, _ = prometheus_client.start_http_server(address[1], address[0], self._registry)
            # Any local user may connect, and each connection has a thread.
            server.RequestHandlerClass.timeout = _CLIENT_SECONDS  # type: ignore[attr-defined]
        except (OSError, UnicodeError) as error:
            if not is_retry:
                LOG.warning("no metrics until [doorstep] metrics_listen can be used: %s", error)
            retry = threading.Timer(_BIND_AGAIN_SECONDS, self.serve, [address, True])
            retry.daemon = True
            retry.start()

    def record(self, started: float, outcome: Outcome) -> None:
        """Count a reconcile that began at `started`, by the monotonic clock."""
        now = time.monotonic()
        self._reconcile_time.observe(now - started)
        for code in {trouble.code for trouble in outcome.troubles}:
            self._errors.labels(code).inc()
        if plan := outcome.plan:
            ready = plan.ports.keys() - outcome.unready
            for port_id in ready - self._ready:
                self._time_to_ready.observe(now - self._pending_since.get(port_id, started))
            pending = (*outcome.unready, *(port_id for port_id, each in plan.skipped.items() if each.waiting))
            self._ready, self._pending_since = ready, {each: self._pending_since.get(each, started) for each in pending}

    def collect(self) -> Iterator[Metric]:
        progress = self._current()
        seen = self._examine()
        yield from _health(seen.status)
        idle = time.monotonic() - self.last_turn
        yield _gauge("loop_age_seconds", "Time since the agent's loop last turned.", [], [[idle]])
        yield _counter("process_starts", "Times that the agent started a process.", ["process"], progress.starts)
        yield _counter("proxy_reloads", "Times that the agent reloaded HAProxy.", [], [[progress.reloads]])
        yield from _traffic(seen)
        yield from _by_project(
            seen.status, self._usage.read(seen.master, seen.counters.usage if seen.counters else None)
        )
        yield from _dropped(progress.settings.ovs_rundir)
        yield from _guards(seen, progress.settings.ovs_rundir)
        yield from _backends(seen.status)
        yield from _responder(seen)
        yield from _limits(seen, progress)


def _health(status: Status) -> Iterator[Metric]:
    yield _gauge("info", "The version and driver.", ["version", "driver"], [(__version__, status.driver or "", 1)])
    yield _gauge("healthy", "1 when `doorstep status` would exit 0.", [], [[status.healthy]])
    codes = sorted({each.code for each in status.troubles})
    yield _gauge("trouble", "1 for each kind of trouble that is present.", ["code"], [(code, 1) for code in codes])
    yield _gauge("ports", "Local ports, by state.", ["state"], status.port_counts.items())
    ends = [(each.file, each.ends) for each in status.certificates if each.ends]
    yield _gauge("certificate_expiry_seconds", "The Unix time at which each certificate expires.", ["file"], ends)
    yield _gauge("networks", "Networks with a local port.", [], [[len(status.networks)]])


def _traffic(seen: Examination) -> Iterator[Metric]:
    names = {proxy.METADATA: ("metadata", "80")} | {each.listener: _labels(each) for each in seen.status.channels}
    ports = _frontends(seen.status.channels) | {proxy.METADATA: names[proxy.METADATA]}
    fronts = [(ports[r["pxname"]], r) for r in seen.statistics if r["svname"] == "FRONTEND" and r["pxname"] in ports]
    carried = [(names[r["pxname"]], r) for r in seen.statistics if r["pxname"] in names and r["svname"] in _TOTALS]
    labels = ["channel", "port"]
    answers = [
        (*name, kind, row[f"hrsp_{kind}"]) for name, row in carried if row["mode"] == "http" for kind in _STATUS_CLASSES
    ]
    yield _counter("requests", "HTTP requests answered, by class of status.", [*labels, "status"], answers)
    yield _counter("connections", "TCP connections from guests.", labels, [(*n, r["conn_tot"]) for n, r in fronts])
    yield _gauge("open_connections", "TCP connections now open.", labels, [(*n, r["scur"]) for n, r in fronts])
    denied = [(*name, int(row["dcon"] or 0) + int(row["dses"] or 0)) for name, row in fronts]
    yield _counter("refused_connections", "TCP connections with no grant, or over a limit.", labels, denied)
    volumes = [(*n, way, r[key]) for n, r in carried for way, key in (("from_guests", "bin"), ("to_guests", "bout"))]
    yield _counter("bytes", "Bytes carried over TCP.", [*labels, "direction"], volumes)

    names[proxy.NOVA if seen.status.nova else proxy.RESPONDER] = names.pop(proxy.METADATA)
    backs = [(names[r["pxname"]], r) for r in seen.statistics if r["svname"] == "BACKEND" and r["pxname"] in names]
    phases = (("queue", "qtime"), ("connect", "ctime"), ("response", "rtime"))
    times = [(*name, phase, int(row[key] or 0) / 1000) for name, row in backs for phase, key in phases]
    yield _gauge("latency_seconds", "Mean time in each phase, over the last 1024 requests.", [*labels, "phase"], times)
    yield _gauge("queued_requests", "Requests waiting for a backend.", labels, [(*n, r["qcur"]) for n, r in backs])
    tokens = [(kind, r[f"hrsp_{kind}"]) for r in seen.statistics if _is_issuer(r) for kind in ("2xx", "4xx", "5xx")]
    yield _counter("identity_requests", "Requests for the issuer, by class of status.", ["status"], tokens)
    with contextlib.suppress(HostError):
        waits = [[seen.master.counter("lease_waits") + (seen.counters.lease_waits if seen.counters else 0)]]
        yield _counter("lease_waits", "Requests and connections that waited for the lease.", [], waits)
    with contextlib.suppress(HostError):
        throttled = [(action, seen.master.counter(action)) for action in ("delayed", "refused")]
        yield _counter("throttled_requests", "Metadata requests over a VM's limit.", ["action"], throttled)


def _frontends(channels: Sequence[ChannelReport]) -> dict[str, tuple[str, str]]:
    """A connection is counted before its channel is known, so a port that several share has no channel's name."""
    on_tcp = [each for each in channels if each.protocol != "udp" and not each.callers]
    users = Counter(each.port for each in on_tcp)
    return {proxy.frontend_of(each.port): (each.name * (users[each.port] == 1), str(each.port)) for each in on_tcp}


def _by_project(status: Status, usage: Mapping[str, Usage]) -> Iterator[Metric]:
    names, labels = {each.listener: _labels(each) for each in status.channels}, ["project", "channel", "port"]
    keys = {key: (project, *names[rest]) for key in usage for project, _, rest in [key.partition("/")] if rest in names}
    uses = [(*name, usage[key].connections) for key, name in keys.items()]
    yield _counter("project_connections", "TCP connections, HTTP requests and UDP flows.", labels, uses)
    volumes = [(*name, way, getattr(usage[key], way)) for key, name in keys.items() for way in Usage._fields[1:]]
    yield _counter("project_bytes", "Bytes carried on channels.", [*labels, "direction"], volumes)


def _is_issuer(row: dict[str, str]) -> bool:
    return (row["pxname"], row["svname"]) == (proxy.ISSUER, "FRONTEND")


def _dropped(rundir: Path) -> Iterator[Metric]:
    with contextlib.suppress(HostError):
        counts = [(reason.name.lower(), count) for reason, count in frames.dropped(rundir).items()]
        yield _counter("dropped_frames", "Frames for a metadata address that were dropped.", ["reason"], counts)


def _guards(seen: Examination, rundir: Path) -> Iterator[Metric]:
    if counters := seen.counters:
        refused = [(each, counters.refused.get(each)) for each in Guard]
        would = [(each, counters.would_stop.get(each)) for each in AUDITED]
        yield _counter("policy_refused_requests", "Requests that a guard refused.", ["guard"], refused)
        yield _counter("policy_would_stop_requests", "Served requests that a setting would stop.", ["setting"], would)
    with contextlib.suppress(HostError):
        forwarded = [[frames.forwarded(rundir)]]
        yield _counter("forwarded_connections", "Metadata connections from behind a guest's own router.", [], forwarded)


def _backends(status: Status) -> Iterator[Metric]:
    services = [(("metadata", "80"), status.nova), *((_labels(each), each.backends) for each in status.channels)]
    # Two names can have one address.
    states = {(*name, each.address): each.up for name, backends in services for each in backends if each.up is not None}
    samples = [(*key, up) for key, up in states.items()]
    yield _gauge("backend_up", "1 for a backend that passes its checks.", ["channel", "port", "backend"], samples)


def _responder(seen: Examination) -> Iterator[Metric]:
    if not seen.counters:
        return
    yield _gauge("long_polls", "Requests waiting for a change.", [], [[seen.counters.waiting]])
    udp = seen.counters.udp
    relays = [(_labels(each), udp[each.listener]) for each in seen.status.channels if each.listener in udp]
    labels = ["channel", "port"]
    yield _gauge("udp_flows", "UDP flows now open.", labels, [(*name, each.flows) for name, each in relays])
    fates = [
        (*name, *fate)
        for name, each in relays
        for fate in (("to_backends", each.to_backends), ("to_guests", each.to_guests), ("refused", each.refused))
    ]
    yield _counter("udp_datagrams", "UDP datagrams, by what became of them.", [*labels, "fate"], fates)
    evicted = [(*name, each.evicted) for name, each in relays]
    yield _counter("udp_evictions", "UDP flows ended to keep a VM within its limit.", labels, evicted)


def _limits(seen: Examination, progress: report.Progress) -> Iterator[Metric]:
    counts: dict[str, int] = dict.fromkeys(proxy.Resource, 0)
    counts |= dict(progress.limited) | (seen.counters.limited if seen.counters else {})
    with contextlib.suppress(HostError):
        counts |= {resource: seen.master.counter(resource) for resource in proxy.LIMITED_BY_HAPROXY}
    yield _counter("limited", "Times that a shared resource was at a limit.", ["resource"], counts.items())
    yield _gauge("old_workers", "HAProxy workers that live on after a reload.", [], [[progress.old_workers]])


def _labels(channel: ChannelReport) -> tuple[str, str]:
    """A name alone is not unique, since the file and the API can both use it."""
    return channel.name, f"{channel.port}{'/udp' if channel.protocol == 'udp' else ''}"


def _gauge(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"doorstep_{name}", meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"doorstep_{name}", meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    # The file and the API can each have a channel with one name and port.
    totals: dict[tuple[str, ...], float] = {}
    for *labels, value in samples:
        totals[tuple(labels)] = totals.get(tuple(labels), 0) + float(value or 0)
    for key, total in totals.items():
        family.add_metric(key, total)
    return family
