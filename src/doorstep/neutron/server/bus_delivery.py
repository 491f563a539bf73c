"""Deliver channels and policies on ML2/OVS: tell the hosts that something changed, and answer when they ask for it."""

from collections.abc import Iterable, Sequence
from typing import Any

import oslo_messaging
from neutron_lib import context as neutron_context
from neutron_lib import rpc
from neutron_lib.db import api as db_api

from doorstep.common.contracts import bus
from doorstep.neutron.server import channel_store, openings, policy_store
from doorstep.neutron.work_queue import WorkQueue

# A notice is a method of the hosts, and the network that it is about, if any.
_Notice = tuple[str, str]


class _FetchEndpoint:
    target = oslo_messaging.Target(version=bus.FETCH_VERSION)

    @db_api.retry_if_session_inactive()
    def fetch(self, context: Any, network_ids: list[str], port_ids: Sequence[str] = ()) -> dict[str, object]:
        with db_api.CONTEXT_READER.using(context):
            return {
                "channels": channel_store.published(context),
                "open": openings.by_network(context, network_ids),
                "policies": policy_store.of_networks(context, network_ids) | policy_store.of_ports(context, port_ids),
            }


class BusDelivery:
    def __init__(self) -> None:
        self._notices: WorkQueue[_Notice] = WorkQueue("tell the hosts of changed channels", self._send)

    def listen(self) -> list[Any]:
        connection = rpc.Connection()
        connection.create_consumer(bus.FETCH_TOPIC, [_FetchEndpoint()])
        return list(connection.consume_in_threads())

    def process_started(self, worker: object) -> None:
        # The process that this one replaces may have died between a commit and its notice.
        self._notices.add(("server_started", ""))

    def channels_changed(self) -> None:
        self._notices.add(("channels_changed", ""))

    def networks_changed(self, network_ids: Iterable[str]) -> None:
        self._notices.add(*(("networks_changed", network_id) for network_id in network_ids))

    def port_changed(self, port_id: str, network_id: str) -> None:
        self.networks_changed([network_id])

    def _send(self, notices: set[_Notice]) -> None:
        target = oslo_messaging.Target(topic=bus.NOTICE_TOPIC, version=bus.VERSION)
        hosts = rpc.get_client(target).prepare(fanout=True)
        context = neutron_context.get_admin_context_without_session()
        methods = {method for method, _ in notices}
        # This one makes every host fetch everything at once.
        if "channels_changed" in methods:
            hosts.cast(context, "channels_changed")
            return
        if "server_started" in methods:
            hosts.cast(context, "server_started")
        if "networks_changed" in methods:
            hosts.cast(context, "networks_changed", ids=[network_id for _, network_id in notices if network_id])
