"""The local Open vSwitch database, read as a Switch."""

from doorstep.changes import changed_keys, patched
from doorstep.model.records import parse_mtu
from doorstep.model.switch import Bridge, Interface, Switch
from doorstep.ovsdb.database import Database, Row

_COLUMNS = {
    "Open_vSwitch": ["external_ids"],
    "Bridge": ["name", "ports", "datapath_type", "fail_mode"],
    "Port": ["interfaces", "external_ids"],
    "Interface": ["name", "ofport", "external_ids", "mtu", "link_state"],
}


class LocalDatabase:
    def __init__(self, remote: str) -> None:
        self.database = Database("Open_vSwitch", [remote], _COLUMNS)
        self._unread: set[tuple[str, int]] = set()
        # Each Port row's bridge and interface names, and each Interface row's Port row.
        self._bridge_of: dict[int, str] = {}
        self._names_in: dict[int, list[str]] = {}
        self._port_of: dict[int, int] = {}
        self._switch: Switch | None = None

    def switch(self) -> Switch | None:
        """The same object until something changes. None until the database has first answered."""
        self._unread |= self.database.take_changes()
        if self._unread and self.database.rows["Open_vSwitch"]:
            switch, self._unread = self._read(), set()
            self._switch = self._switch if switch == self._switch else switch
        return self._switch

    def connect(self, timeout: float = 5.0) -> Switch:
        """For commands that run once."""
        self.database.block_until(lambda: self.switch() is not None, timeout)
        assert self._switch is not None
        return self._switch

    def _read(self) -> Switch:
        rows, last = self.database.rows, self._switch or Switch({}, {}, {}, {})
        stale: list[str] = []
        theirs: dict[str, Interface] = {}
        ours: dict[str, Interface] = {}
        for port_key in self._changed_ports():
            stale += self._names_in.pop(port_key, ())
            if bridge := self._bridge_of.get(port_key):
                port = rows["Port"][port_key]
                for key in port["interfaces"]:
                    interface = _interface(bridge, port_key, port, rows["Interface"][key])
                    (ours if interface.is_ours else theirs)[interface.name] = interface
                    self._names_in.setdefault(port_key, []).append(interface.name)
                    self._port_of[key] = port_key
        bridges = {
            row["name"]: Bridge(key, row["datapath_type"] or "system", row["fail_mode"] == "secure")
            for key, row in rows["Bridge"].items()
        }
        root = next(iter(rows["Open_vSwitch"].values()))
        interfaces = patched(last.interfaces, stale, theirs), patched(last.own_interfaces, stale, ours)
        return Switch(root["external_ids"], bridges, *interfaces)

    def _changed_ports(self) -> set[int]:
        ports = {key for table, key in self._unread if table == "Port"}
        ports.update(self._port_of.pop(key, 0) for table, key in self._unread if table == "Interface")
        if any(table == "Bridge" for table, _ in self._unread):
            earlier, self._bridge_of = self._bridge_of, {}
            for bridge in self.database.rows["Bridge"].values():
                self._bridge_of |= dict.fromkeys(bridge["ports"], bridge["name"])
            ports |= changed_keys(earlier, self._bridge_of)
        return ports


def _interface(bridge: str, port_key: int, port: Row, row: Row) -> Interface:
    return Interface(
        name=row["name"],
        bridge=bridge,
        ofport=row["ofport"],
        external_ids=row["external_ids"],
        port_uuid=port_key,
        port_external_ids=port["external_ids"],
        mtu=parse_mtu(row["mtu"]),
        link_down=row["link_state"] == "down",
    )
