"""The local Open vSwitch database, read as a Switch."""

from doorstep.common.changes import changed_keys, patched
from doorstep.common.contracts.records import parse_mtu
from doorstep.common.model.switch import Bridge, Interface, Switch
from doorstep.common.ovsdb.database import Database, Row

# Held in the database, so that two agents with different state folders meet.
AGENT_LOCK = "doorstep_agent"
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
        self._bridges: dict[int, Row] = {}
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
                    interface = _interface(bridge, port_key, port, key, rows["Interface"][key])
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
            earlier, self._bridges = self._bridges, dict(self.database.rows["Bridge"])
            ports |= self._move_ports(
                [(earlier.get(key), self._bridges.get(key)) for key in changed_keys(earlier, self._bridges)]
            )
        return ports

    def _move_ports(self, changes: list[tuple[Row | None, Row | None]]) -> set[int]:
        """Takes bridges' rows as they were and as they are. Returns the ports that left or joined one."""
        left, joined = set[int](), dict[int, str]()
        for old, new in changes:
            before, after = (set(row["ports"] if row else ()) for row in (old, new))
            left |= before - after
            if new:
                joined |= dict.fromkeys(after - before, new["name"])
        for key in left:
            del self._bridge_of[key]
        self._bridge_of |= joined
        return left | joined.keys()


def _interface(bridge: str, port_key: int, port: Row, key: int, row: Row) -> Interface:
    return Interface(
        name=row["name"],
        bridge=bridge,
        ofport=row["ofport"],
        external_ids=row["external_ids"],
        port_uuid=port_key,
        port_external_ids=port["external_ids"],
        mtu=parse_mtu(row["mtu"]),
        link_down=row["link_state"] == "down",
        uuid=key,
    )
