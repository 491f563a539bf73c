"""The local Open vSwitch database, read as a Switch."""

from doorstep.memo import Memo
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
        self._interface = Memo(_interface)
        self._switch: Switch | None = None

    def switch(self) -> Switch | None:
        """The same object until something changes. None until the database has first answered."""
        if self.database.take_changes():
            self._switch = self._read()
        return self._switch

    def connect(self, timeout: float = 5.0) -> Switch:
        """For commands that run once."""
        self.database.block_until(lambda: self.switch() is not None, timeout)
        assert self._switch is not None
        return self._switch

    def _read(self) -> Switch | None:
        rows = self.database.rows
        root = next(iter(rows["Open_vSwitch"].values()), None)
        if root is None:
            return self._switch
        bridges: dict[str, Bridge] = {}
        theirs: dict[str, Interface] = {}
        ours: dict[str, Interface] = {}
        for key, bridge in rows["Bridge"].items():
            name = bridge["name"]
            bridges[name] = Bridge(key, bridge["datapath_type"] or "system", bridge["fail_mode"] == "secure")
            for port_key in bridge["ports"]:
                port = rows["Port"][port_key]
                for each in port["interfaces"]:
                    interface = self._interface(each, name, port_key, port, rows["Interface"][each])
                    (ours if interface.is_ours else theirs)[interface.name] = interface
        self._interface.end_round()
        return Switch(root["external_ids"], bridges, theirs, ours)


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
