"""Fetch the API's channels and policies from the plugin: at start, for a new port, on a notice and on reconnecting.

The server may have no plugin, which looks the same as a server that is down: nobody answers. Either
way `latest` stays as it was, and the fetch is repeated ever more rarely.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import oslo_messaging
from neutron_lib import context as neutron_context
from neutron_lib import rpc

from doorstep.common.contracts import bus
from doorstep.neutron import internals
from doorstep.neutron.l2.policies import Policies
from doorstep.neutron.work_queue import WorkQueue

LOG = logging.getLogger(__name__)

_FETCH_TIMEOUT = 10
_LONGEST_PAUSE = 10
_LONGEST_PAUSE_WITHOUT_PLUGIN = 900
# A server's start reaches all hosts at once, and is rarely news, so they spread their fetches.
_SPREAD_SECONDS = 5
_CONNECTION_CHECK_SECONDS = 0.5
_BLIND_FETCH_SECONDS = 300


@dataclass(frozen=True, slots=True)
class FetchedChannels:
    record: str
    # This maps every network that was asked about to the IDs of its open channels.
    open: Mapping[str, tuple[str, ...]]
    policies: Policies


class _NoticeEndpoint:
    target = oslo_messaging.Target(version=bus.VERSION)

    def __init__(self, fetch: Callable[[], None], follows_any: Callable[[list[str]], bool]) -> None:
        self._fetch = fetch
        self._follows_any = follows_any
        self._delayed: threading.Timer | None = None

    def channels_changed(self, _context: Any) -> None:
        self._fetch()

    def networks_changed(self, _context: Any, ids: list[str]) -> None:
        if self._follows_any(ids):
            self._fetch()

    def server_started(self, _context: Any) -> None:
        if self._delayed is None or not self._delayed.is_alive():
            self._delayed = threading.Timer(random.uniform(0, _SPREAD_SECONDS), self._fetch)
            self._delayed.daemon = True
            self._delayed.start()


class ChannelFeed:
    def __init__(self, changed: Callable[[], None], reconnected: Callable[[], None]) -> None:
        self.latest: FetchedChannels | None = None
        self._changed = changed
        self._reconnected = reconnected
        self._network_ids: frozenset[str] = frozenset()
        self._port_ids: frozenset[str] = frozenset()
        self._has_plugin = False
        self._fetches: WorkQueue[None] = WorkQueue(
            "fetch channels from Neutron's doorstep service plugin (harmless if it has none)",
            lambda _: self._fetch(),
            _LONGEST_PAUSE_WITHOUT_PLUGIN,
        )

    def start(self) -> None:
        connection = rpc.Connection()
        endpoint = _NoticeEndpoint(self._ask, lambda ids: not self._network_ids.isdisjoint(ids))
        connection.create_consumer(bus.NOTICE_TOPIC, [endpoint], fanout=True)
        (server,) = connection.consume_in_threads()
        threading.Thread(target=self._watch_connection, args=[server], name="doorstep", daemon=True).start()
        self._ask()

    def follow(self, network_ids: set[str], port_ids: set[str], has_served: bool) -> None:
        """Keep all about these current. `has_served` is whether OVSDB has channels from an earlier fetch."""
        if has_served or self.latest:
            self._has_plugin = True
            self._fetches.longest_pause = _LONGEST_PAUSE
        has_new = not network_ids <= self._network_ids or not port_ids <= self._port_ids
        self._network_ids, self._port_ids = frozenset(network_ids), frozenset(port_ids)
        latest = self.latest
        # Notices for a network that left are ignored, so what is known of it has to go too.
        has_stale = latest is not None and not latest.open.keys() <= network_ids
        if self._has_plugin and (has_new or has_stale):
            self._ask()

    def _ask(self) -> None:
        self._fetches.add(None)

    def _fetch(self) -> None:
        port_ids, network_ids = self._port_ids, self._network_ids
        answer = self._call(sorted(network_ids), sorted(port_ids))
        opened = {network_id: tuple(answer["open"].get(network_id, ())) for network_id in network_ids}
        self.latest = FetchedChannels(answer["channels"], opened, Policies(port_ids, answer["policies"]))
        if network_ids != self._network_ids or not self._port_ids <= port_ids:
            self._ask()
        self._changed()

    def _call(self, network_ids: list[str], port_ids: list[str]) -> Any:
        plugin = rpc.get_client(oslo_messaging.Target(topic=bus.FETCH_TOPIC, version=bus.FETCH_VERSION))
        context = neutron_context.get_admin_context_without_session()
        return plugin.prepare(timeout=_FETCH_TIMEOUT).call(context, "fetch", network_ids=network_ids, port_ids=port_ids)

    def _watch_connection(self, server: Any) -> None:
        """Fetch after each reconnection, since notices are lost with a broker's queues. Watching sends no message."""
        try:
            known = internals.bus_channel(server)
        except AttributeError:
            LOG.warning("Reconnections are not visible; fetching channels every %d s", _BLIND_FETCH_SECONDS)
            while True:
                time.sleep(_BLIND_FETCH_SECONDS)
                self._ask()
        while True:
            current = internals.bus_channel(server)
            # The pause also lets a new connection declare its queue before the fetch.
            time.sleep(_CONNECTION_CHECK_SECONDS)
            if current is not None and current is not known:
                known = current
                LOG.info("Reconnected to the message bus; fetching channels")
                self._ask()
                self._reconnected()
