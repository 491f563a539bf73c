"""Run the issuer: listen, follow its files, rotate its keys, and serve its metrics."""

import asyncio
import logging
import signal
import ssl
import threading
import time
from collections.abc import Callable, Iterator

import prometheus_client
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from doorstep import __version__
from doorstep.common.config import certificates
from doorstep.common.config.loader import ConfigSource
from doorstep.common.errors import InputError
from doorstep.issuer import peers
from doorstep.issuer.inputs import Inputs
from doorstep.issuer.keys import Keys, list_keys
from doorstep.issuer.routes import Routes

LOG = logging.getLogger(__name__)
_ROUND_SECONDS, _COMPARE_SECONDS = 0.5, 10
_IDLE_SECONDS, _HANDSHAKE_SECONDS, _STOP_SECONDS = 75, 10, 10


class Issuer(Collector):
    def __init__(self, source: ConfigSource) -> None:
        self._inputs = Inputs(source)
        settings = self._inputs.setup.settings
        if not list_keys(settings.keys_dir) and (fault := peers.disagreement(settings.url, None)):
            raise InputError(fault)
        self._keys = Keys(settings.keys_dir, time.time())
        self._routes = Routes(self._inputs, self._keys)
        # These are the last complaints about each kind of input that is being refused.
        self._refused: dict[str, str] = {}

    async def serve(self) -> None:
        """Return on SIGTERM or SIGINT, once the requests in flight have their answers."""
        loop, stopping, setup = asyncio.get_running_loop(), asyncio.Event(), self._inputs.setup
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        setup.tls.sni_callback = self._use_current_certificates
        logging.getLogger("aiohttp.server").addFilter(_is_own_fault)
        server = web.Server(self._routes.answer, access_log=None, keepalive_timeout=_IDLE_SECONDS)
        listener = await loop.create_server(
            server, *setup.settings.listen, ssl=setup.tls, backlog=1024, ssl_handshake_timeout=_HANDSHAKE_SECONDS
        )
        if address := setup.settings.metrics_listen:
            registry = prometheus_client.CollectorRegistry()
            registry.register(self)
            prometheus_client.start_http_server(address[1], address[0], registry)
        LOG.info("issuing tokens as %s", setup.settings.url)
        threading.Thread(target=self._compare_keys_forever, daemon=True).start()
        while not stopping.is_set():
            await asyncio.sleep(_ROUND_SECONDS)
            before = self._inputs.setup
            await asyncio.to_thread(self._follow_files)
            if self._inputs.setup is not before:
                self._routes.verdicts.forget()
        listener.close()
        server.pre_shutdown()
        await server.shutdown(_STOP_SECONDS)

    def collect(self) -> Iterator[Metric]:
        name, now = "doorstep_issuer", time.time()
        info = GaugeMetricFamily(f"{name}_info", "The version.", labels=["version"])
        info.add_metric([__version__], 1)
        requests = CounterMetricFamily(f"{name}_requests", "Requests for a token, by outcome.", labels=["outcome"])
        for outcome, count in self._routes.outcomes.items():
            requests.add_metric([outcome], count)
        yield from (info, requests)
        yield CounterMetricFamily(f"{name}_lookups", "Verdicts that were not kept.", self._routes.verdicts.lookups)
        yield GaugeMetricFamily(f"{name}_keys", "Keys that are published.", len(self._keys.published))
        yield GaugeMetricFamily(
            f"{name}_key_start_seconds", "When the signing key began.", self._keys.signer(now).starts
        )
        yield GaugeMetricFamily(f"{name}_refused_inputs", "Kinds of file or key that are wrong.", len(self._refused))

        ends = GaugeMetricFamily(
            "doorstep_certificate_expiry_seconds", "When each certificate expires.", labels=["file"]
        )
        for each in filter(lambda each: each.ends, self._inputs.setup.certificates):
            ends.add_metric([each.file], each.ends)
        yield ends

    def _compare_keys_forever(self) -> None:
        """Another issuer may start later than this one, or lose its keys."""
        while True:
            key_id = self._keys.signer(time.time()).public["kid"]
            self._note("peers", peers.disagreement(self._inputs.setup.settings.url, key_id))
            time.sleep(_COMPARE_SECONDS)

    def _note(self, kind: str, complaint: str) -> None:
        if not complaint:
            self._refused.pop(kind, None)
        elif self._refused.get(kind) != complaint:
            LOG.warning("%s: %s", kind, complaint)
            self._refused[kind] = complaint

    def _use_current_certificates(self, connection: ssl.SSLObject, *_: object) -> None:
        connection.context = self._inputs.setup.tls

    def _follow_files(self) -> None:
        now, days = time.time(), self._inputs.setup.settings.rotation_days
        steps: dict[str, Callable[[], None]] = {
            "options": self._inputs.follow,
            "rotation": lambda: self._keys.rotate_if_due(now, days),
            "keys": lambda: self._keys.follow(now),
        }
        for kind, step in steps.items():
            try:
                step()
                self._note(kind, "")
            except (InputError, OSError) as error:
                cause = f"{error.strerror}, in keys_dir" if isinstance(error, OSError) else str(error)
                self._note(kind, f"{cause} (what was last good stays in force)")
        self._note("certificates", "; ".join(certificates.faults(self._inputs.setup.certificates)))


def _is_own_fault(record: logging.LogRecord) -> bool:
    """Anyone may connect, and could fill the log with requests that do not parse."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
