"""Carry a VM's boot time through a live migration. The host that it leaves writes it in its own Chassis_Private row."""

import contextlib
import time
from collections.abc import Mapping

import msgspec

from doorstep.common.contracts import lease, records
from doorstep.common.errors import InputError
from doorstep.hypervisor.ovsdb.database import Database, as_uuid, edit_map, is_row

_TABLE = "Chassis_Private"


class Migrations:
    def __init__(self, database: Database, chassis_name: str) -> None:
        self._database, self._name = database, chassis_name
        self._sources: frozenset[int] = frozenset()
        self._told: Mapping[str, int] = {}

    def listen_to(self, sources: frozenset[int]) -> None:
        """These chassis are sending VMs here. They are watched until the next ones are, in case their word is late."""
        if not sources <= self._sources:
            self._sources = sources
            theirs = [["chassis", "==", as_uuid(each)] for each in sources]
            self._database.watch(_TABLE, [["name", "==", self._name], *theirs])

    def heard(self) -> dict[str, int]:
        """Return the Unix time at which each port's VM booted."""
        found: dict[str, int] = {}
        for row in self._database.rows[_TABLE].values():
            if row["name"] != self._name and (record := row["external_ids"].get(records.LEAVING_KEY)):
                with contextlib.suppress(InputError, msgspec.ValidationError):
                    boots = msgspec.convert(records.decode(record, records.LEAVING_KEY).get("boots"), dict[str, int])
                    found |= {port_id: at for port_id, at in boots.items() if 0 < at < 2**40}
        return found

    def tell(self, boots: Mapping[str, int]) -> None:
        """These ports are leaving, and their VMs booted at these uptimes."""
        if not boots or boots == self._told or not self._database.connected:
            return
        for key in (key for key, row in self._database.rows[_TABLE].items() if row["name"] == self._name):
            self._told, offset = boots, round(time.time() - lease.now())
            record = records.encode({"boots": {port_id: max(1, at + offset) for port_id, at in boots.items()}})
            edit = edit_map(_TABLE, is_row(key), "external_ids", {records.LEAVING_KEY: record})
            self._database.submit([edit], self._written)

    def _written(self, results: object) -> None:
        if results is None:
            self._told = {}
