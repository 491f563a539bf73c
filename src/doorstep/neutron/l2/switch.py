"""The local OVSDB, read and written over the OVS agent's own connection."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from doorstep.common.contracts import records
from doorstep.neutron import ovsdb

# Neutron joins a trunk's bridge to br-int with patch ports, whose names say what they are.
_PARENT_ON_TRUNK_BRIDGE = "tpt-"
_SUBPORT_ON_TRUNK_BRIDGE = "spt-"


@dataclass(frozen=True, slots=True)
class Plug:
    """A port of the integration bridge that names a Neutron port."""

    row: uuid.UUID
    port_id: str
    facts: str | None
    receipt: str | None


@dataclass(frozen=True, slots=True)
class Wiring:
    """A trunk's bridge, and the ID and VLAN of each subport on it."""

    bridge: uuid.UUID
    subports: frozenset[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, slots=True)
class Contents:
    plugs: list[Plug]
    # By the ID of the trunk's parent port.
    trunks: dict[str, Wiring]
    channels: str | None


class Switch:
    def __init__(self, integration_bridge: Any) -> None:
        self._name = integration_bridge.br_name
        self._api = integration_bridge.ovsdb

    def watch(self, changed: Callable[[], None]) -> None:
        keys = {
            "Port": (records.FACTS_KEY, records.READY_KEY),
            "Interface": ("iface-id",),
            "Open_vSwitch": (records.CHANNELS_KEY,),
        }
        self._api.idl_monitor.notify_handler.watch_events(
            ovsdb.Watch(table, ovsdb.keys_changed("external_ids", *names), lambda _: changed())
            for table, names in keys.items()
        )

    def read(self) -> Contents:
        contents: Contents = ovsdb.transact(self._api, self._contents)
        return contents

    def write(self, facts: Mapping[uuid.UUID, str | None], channels: str | None) -> None:
        """Set or remove these rows' facts, and set the channels if given, in one transaction."""

        def edit() -> None:
            for row_id, encoded in facts.items():
                if row := self._api.tables["Port"].rows.get(row_id):
                    ovsdb.put_key(row, "external_ids", records.FACTS_KEY, encoded)
                    if encoded is None:
                        ovsdb.put_key(row, "external_ids", records.READY_KEY, None)
            if channels is not None:
                for row in self._rows("Open_vSwitch"):
                    ovsdb.put_key(row, "external_ids", records.CHANNELS_KEY, channels)

        ovsdb.transact(self._api, edit)

    def _rows(self, table: str) -> list[Any]:
        return list(self._api.tables[table].rows.values())

    def _contents(self) -> Contents:
        plugs, trunks = [], {}
        for bridge in self._rows("Bridge"):
            ports = [(port, port_id) for port in bridge.ports if (port_id := _neutron_id(port))]
            if bridge.name == self._name:
                for port, port_id in ports:
                    ids = port.external_ids
                    plugs.append(Plug(port.uuid, port_id, ids.get(records.FACTS_KEY), ids.get(records.READY_KEY)))
                continue
            subports = frozenset(
                (port_id, tuple(port.tag)) for port, port_id in ports if port.name.startswith(_SUBPORT_ON_TRUNK_BRIDGE)
            )
            for port, port_id in ports:
                if port.name.startswith(_PARENT_ON_TRUNK_BRIDGE):
                    trunks[port_id] = Wiring(bridge.uuid, subports)
        channels = [root.external_ids.get(records.CHANNELS_KEY) for root in self._rows("Open_vSwitch")]
        return Contents(plugs, trunks, channels[0] if channels else None)


def _neutron_id(port: Any) -> str | None:
    interfaces = port.interfaces
    return interfaces[0].external_ids.get("iface-id") if len(interfaces) == 1 else None
