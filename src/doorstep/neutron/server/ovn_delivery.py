"""Deliver channels and policies on ML2/OVN: keep Doorstep's keys in the Northbound database equal to Neutron's tables.

Three things ask for a comparison: an API request, a Northbound row that appears or whose keys
change (a database sync, a re-created port), and the maintenance worker's periodic pass. Workers
take no lock against each other. Instead, whoever writes reads Neutron's tables again afterwards, so
a stale write is corrected by its own author.
"""

import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from neutron.db.models_v2 import Port
from neutron.plugins.ml2.drivers.ovn.mech_driver.ovsdb.worker import MaintenanceWorker
from neutron.services.trunk.models import Trunk
from neutron_lib import constants
from neutron_lib import context as neutron_context
from neutron_lib.db import api as db_api

from doorstep.common.contracts import records
from doorstep.neutron import ovsdb
from doorstep.neutron.server import channel_store, openings, ovn_dhcp, policy_store
from doorstep.neutron.work_queue import WorkQueue

_REPAIR_SECONDS = 300
_LOCK_CHECK_SECONDS = 2
# Beyond this many tasks, comparing everything is cheaper than naming each row in a query.
_MOST_NAMED = 1000
_PORT_KEYS = (records.OPEN_KEY, records.TRUNK_KEY, records.POLICY_KEY)
_PORTS = "Logical_Switch_Port"


class _Task(NamedTuple):
    # This is "watch", "everything", "channels", "network", "subnet" or "port".
    kind: str
    id: str = ""
    # After an API change, write even what looks right: this worker's copy of the row may be behind.
    is_change: bool = False


@dataclass(frozen=True)
class _Wanted:
    # This is None when the definitions are not in question.
    channels: str | None
    # This maps a port's ID to Doorstep's keys on that port.
    ports: dict[str, dict[str, str]]
    # If this is true, ports that are not listed must have no keys.
    is_complete: bool
    dhcp: ovn_dhcp.Wanted | None


class OvnDelivery:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._tasks: WorkQueue[_Task] = WorkQueue("publish channels, policies and trunk IDs to OVN", self._publish)

    def process_started(self, worker: object) -> None:
        self._tasks.add(_Task("watch"), _Task("channels"))
        # Neutron 26 has no hook for adding a periodic task to this worker.
        if isinstance(worker, MaintenanceWorker):
            threading.Thread(target=self._repair_forever, name="doorstep", daemon=True).start()

    def channels_changed(self) -> None:
        self._tasks.add(_Task("channels", is_change=True))

    def networks_changed(self, network_ids: Iterable[str]) -> None:
        self._tasks.add(*(_Task("network", network_id, is_change=True) for network_id in network_ids))

    def port_changed(self, port_id: str, network_id: str) -> None:
        self._tasks.add(_Task("port", port_id, is_change=True))

    def trunk_changed(self, parent_port_id: str) -> None:
        self._tasks.add(_Task("port", parent_port_id, is_change=True))

    def _repair_forever(self) -> None:
        while True:
            while not self._driver.nb_ovn.idl.has_lock:
                time.sleep(_LOCK_CHECK_SECONDS)
            self._tasks.add(_Task("everything"))
            time.sleep(_REPAIR_SECONDS)

    def _publish(self, tasks: set[_Task]) -> None:
        # This waits until the mechanism driver has connected.
        northbound = self._driver.nb_ovn
        if _Task("watch") in tasks:
            self._watch(northbound)
        # Of several maintenance workers, only the one that holds Neutron's lock may write.
        if northbound.idl.lock_name and not northbound.idl.has_lock:
            return
        wanted = _read(tasks)
        always = not wanted.is_complete and any(task.is_change for task in tasks)
        while ovsdb.transact(northbound, _Write(northbound, wanted, always)):
            written, wanted = wanted, _read(tasks)
            if wanted == written:
                return

    def _watch(self, northbound: Any) -> None:
        port_keys = ovsdb.keys_changed("external_ids", *_PORT_KEYS)
        channels_key = ovsdb.keys_changed("options", records.CHANNELS_KEY)

        def options_changed(row: Any) -> None:
            published = (
                each.options.get(records.CHANNELS_KEY, "") for each in northbound.tables["NB_Global"].rows.values()
            )
            if ovn_dhcp.ANNOUNCED_KEY in row.external_ids or any(ovn_dhcp.ANNOUNCES in each for each in published):
                self._tasks.add(_Task("subnet", row.external_ids.get("subnet_id", "")))

        northbound.idl.notify_handler.watch_events(
            [
                ovsdb.Watch(ovn_dhcp.TABLE, lambda *_: True, options_changed),
                ovsdb.Watch(_PORTS, port_keys, lambda row: self._tasks.add(_Task("port", row.name))),
                ovsdb.Watch("NB_Global", channels_key, lambda _: self._tasks.add(_Task("channels"))),
            ]
        )


@db_api.retry_db_errors
def _read(tasks: Collection[_Task]) -> _Wanted:
    kinds = {task.kind for task in tasks}
    is_complete = "everything" in kinds or len(tasks) > _MOST_NAMED
    port_ids = [task.id for task in tasks if task.kind == "port"]
    network_ids = [task.id for task in tasks if task.kind == "network"]
    context = neutron_context.get_admin_context()
    # A reader could be sent to a replica that has not seen the change yet.
    with db_api.CONTEXT_WRITER.using(context):
        trunks = context.session.query(Trunk.port_id, Trunk.id)
        metadata_ports = context.session.query(Port.id, Port.network_id).filter(
            Port.device_owner == constants.DEVICE_OWNER_DISTRIBUTED, Port.device_id.startswith("ovnmeta-")
        )
        if not is_complete:
            trunks = trunks.filter(Trunk.port_id.in_(port_ids))
            named = sa.or_(Port.id.in_(port_ids), Port.network_id.in_(network_ids))
            metadata_ports = metadata_ports.filter(named)
        networks = dict(metadata_ports.all())
        opened = openings.by_network(context, None if is_complete else set(networks.values()))
        ports: dict[str, dict[str, str]] = {port_id: {} for port_id in (*port_ids, *networks)}
        policies = policy_store.of_networks(context, None if is_complete else set(networks.values()))
        for port_id, record in policy_store.of_ports(context, None if is_complete else port_ids).items():
            # A metadata port carries its network's policy, and never one of its own.
            if port_id not in networks:
                ports.setdefault(port_id, {})[records.POLICY_KEY] = record
        for port_id, network_id in networks.items():
            if network_id in policies:
                ports[port_id][records.POLICY_KEY] = policies[network_id]
            if network_id in opened:
                ports[port_id][records.OPEN_KEY] = records.encode_open(opened[network_id])
        for port_id, trunk_id in trunks:
            ports.setdefault(port_id, {})[records.TRUNK_KEY] = trunk_id
        definitions = channel_store.published(context) if is_complete or "channels" in kinds else None
        subnet_ids = [task.id for task in tasks if task.kind == "subnet"]
        is_for_all = is_complete or _Task("channels", is_change=True) in tasks
        is_due = is_for_all or network_ids or subnet_ids
        dhcp = ovn_dhcp.read(context, network_ids, subnet_ids, is_for_all) if is_due else None
    return _Wanted(definitions, ports, is_complete, dhcp)


@dataclass(frozen=True)
class _Write:
    """This is one Northbound transaction. Calling it returns whether it wrote anything."""

    northbound: Any
    wanted: _Wanted
    always: bool

    def __call__(self) -> bool:
        edits: list[tuple[Any, str, str, str | None]] = []
        if self.wanted.channels is not None:
            rows = self.northbound.tables["NB_Global"].rows.values()
            edits += [(row, "options", records.CHANNELS_KEY, self.wanted.channels) for row in rows]
        for row in self._port_rows():
            keys = self.wanted.ports.get(row.name, {})
            edits += [(row, "external_ids", key, keys.get(key)) for key in _PORT_KEYS]
        for row in self.northbound.tables[ovn_dhcp.TABLE].rows.values() if self.wanted.dhcp else ():
            if self.wanted.dhcp and (changes := list(ovn_dhcp.edits(row, self.wanted.dhcp))):
                # The new value is made from the old, which Neutron may be changing just now.
                row.verify("options")
                edits += [(row, *each) for each in changes]
        wrote = False
        for row, column, key, value in edits:
            if self.always or getattr(row, column).get(key) != value:
                ovsdb.put_key(row, column, key, value)
                wrote = True
        return wrote

    def _port_rows(self) -> list[Any]:
        if self.wanted.is_complete:
            return list(self.northbound.tables[_PORTS].rows.values())
        # A port that is not there yet is seen when it appears.
        rows = (self.northbound.lookup(_PORTS, port_id, default=None) for port_id in self.wanted.ports)
        return [row for row in rows if row is not None]
