"""Keeps the Southbound monitor narrowed to this host's ports, and knows how much of that is confirmed.

Every clause is an `==`, which ovsdb-server answers from a hash. A single clause of another kind
would make it try each one on each row.
"""

from collections.abc import Mapping
from itertools import chain

from doorstep.agent.sources.ovn.bindings import TABLE
from doorstep.common.changes import changed_keys, patched
from doorstep.common.ovsdb.database import Clauses, Database, as_uuid


class Condition:
    def __init__(self, database: Database) -> None:
        self.is_confirmed = False
        # The ports and the datapaths whose rows have all arrived, if they exist.
        self.received: Mapping[str, object] = {}
        self.searched: Mapping[int, object] = {}
        self._database = database
        self._sources: tuple[Mapping[str, object], Mapping[str, object]] = {}, {}
        self._localports: Mapping[int, tuple[str, ...]] = {}
        self._port_clauses: Mapping[str, Clauses] = {}
        self._localport_clauses: Mapping[int, Clauses] = {}
        self._asked: object = None

    def narrow(
        self,
        plugged: Mapping[str, object],
        bound: Mapping[str, object],
        localports: Mapping[int, tuple[str, ...]],
        chassis: int | None,
    ) -> None:
        """Ask for the ports that the first two name, their subports, these localports, and all that is bound here."""
        names = changed_keys(self._sources[0], plugged) | changed_keys(self._sources[1], bound)
        datapaths = changed_keys(self._localports, localports)
        self._sources, self._localports = (plugged, bound), localports
        ports = {
            name: [["logical_port", "==", name], ["parent_port", "==", name]]
            for name in names
            if name in plugged or name in bound
        }
        self._port_clauses = patched(self._port_clauses, names, ports)
        metadata_ports = {
            each: [["logical_port", "==", name] for name in localports[each]]
            for each in datapaths
            if each in localports
        }
        self._localport_clauses = patched(self._localport_clauses, datapaths, metadata_ports)
        asked = self._port_clauses, self._localport_clauses, chassis
        if asked == self._asked:
            return
        self._asked, self.is_confirmed = asked, False
        # What left the condition is no longer known, should it come back before the server confirms.
        self.received = patched(self.received, names - ports.keys(), {})
        self.searched = patched(self.searched, datapaths - metadata_ports.keys(), {})
        clauses = list(chain.from_iterable(chain(self._port_clauses.values(), self._localport_clauses.values())))
        if chassis is not None:
            columns = filter(self._database.columns(TABLE).__contains__, ("chassis", "requested_chassis"))
            clauses += [[column, "==", as_uuid(chassis)] for column in columns]
        self._database.watch(TABLE, clauses)

    def take_confirmation(self) -> bool:
        """True once, when the server has sent all that was last asked for."""
        if self._asked is None or self.is_confirmed or not self._database.is_watching(TABLE):
            return False
        self.received, self.searched, self.is_confirmed = self._port_clauses, self._localport_clauses, True
        return True
