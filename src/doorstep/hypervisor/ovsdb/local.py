"""Read the local Open vSwitch database as a Switch."""

from collections.abc import Mapping

from doorstep.common.contracts.records import FACTS_KEY, READY_KEY, acknowledgement
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import OWNER_KEY, Bridge, Interface, Switch, vm_id_in
from doorstep.hypervisor.ovsdb.database import Database, Row

_COLUMNS = {
    "Open_vSwitch": ["external_ids", "other_config"],
    "Bridge": ["name", "ports", "datapath_type", "fail_mode"],
    "Port": ["interfaces", "external_ids"],
    "Interface": ["name", "ofport", "external_ids", "mtu", "link_state", "ifindex"],
}


class LocalDatabase:
    def __init__(self, remote: str) -> None:
        self.database = Database("Open_vSwitch", [remote], _COLUMNS)
        self._cache = PortCache()
        self._switch: Switch | None = None

    def switch(self) -> Switch | None:
        """Return the same object until something changes, and None until the database has first answered."""
        if self.database.take_changes() and self.database.rows["Open_vSwitch"]:
            switch = read_switch(self.database.rows, self._cache)
            self._switch = self._switch if switch == self._switch else switch
        return self._switch

    def connect(self, timeout: float = 5.0) -> Switch:
        """Wait for the database's answer, as commands that run once do."""
        self.database.block_until(lambda: self.switch() is not None, timeout)
        assert self._switch is not None
        return self._switch


def read_switch(rows: Mapping[str, Mapping[int, Row]], cache: PortCache) -> Switch:
    bridges: dict[str, Bridge] = {}
    theirs: dict[str, Interface] = {}
    ours: dict[str, Interface] = {}
    for bridge_key, bridge in rows["Bridge"].items():
        name = bridge["name"]
        bridges[name] = Bridge(bridge_key, bridge["datapath_type"] or "system", bridge["fail_mode"] == "secure")
        for port_key in bridge["ports"]:
            port = rows["Port"][port_key]
            for key in port["interfaces"]:
                row = rows["Interface"][key]
                side = ours if OWNER_KEY in row["external_ids"] else theirs
                side[row["name"]] = cache.get(row["name"], _interface, name, port_key, port["external_ids"], key, row)
    cache.end_pass()
    [root] = rows["Open_vSwitch"].values()
    is_restoring = root["other_config"].get("flow-restore-wait") == "true"
    return Switch(root["external_ids"], bridges, theirs, ours, is_restoring)


def _interface(bridge: str, port_key: int, port_ids: Mapping[str, str], key: int, row: Row) -> Interface:
    ids = row["external_ids"]
    facts, acknowledged = port_ids.get(FACTS_KEY), port_ids.get(READY_KEY)
    return Interface(
        name=row["name"],
        bridge=bridge,
        ofport=row["ofport"],
        uuid=key,
        port_uuid=port_key,
        iface_id=ids.get("iface-id"),
        attached_mac=ids.get("attached-mac"),
        vm_id=vm_id_in(ids),
        facts=facts,
        acknowledgement=acknowledged,
        is_acknowledged=facts is not None and acknowledged == acknowledgement(facts),
        mtu=row["mtu"] if 68 <= (row["mtu"] or 0) <= 65535 else None,
        link_down=row["link_state"] == "down",
        index=row["ifindex"] or 0,
    )
