"""Keep the Southbound monitor narrowed to this host's ports, and know how much of that is confirmed.

Every clause is an `==`, which ovsdb-server answers from a hash. A single clause of another kind
would make it try each one on each row. Any change makes it scan the whole table, so a clause
that is no longer needed stays until the next one has to be added.
"""

from collections.abc import Mapping

from doorstep.hypervisor.ovsdb.database import Database, as_uuid
from doorstep.hypervisor.ovsdb.southbound import BINDINGS

_MOST_UNNEEDED = 200


class Condition:
    def __init__(self, database: Database) -> None:
        self.is_confirmed = False
        # The rows of these ports, and the localports of these datapaths, have all arrived if they exist.
        self.received = frozenset[str]()
        self.searched = frozenset[int]()
        self._database = database
        self._asked: tuple[frozenset[str], Mapping[int, tuple[str, ...]], int | None] | None = None
        # Each clause that the server has is here as a column and a value.
        self._clauses: set[tuple[str, str | int]] = set()

    def narrow(self, ports: frozenset[str], localports: Mapping[int, tuple[str, ...]], chassis: int | None) -> None:
        """Ask for `ports` and their subports, each datapath's `localports`, and all that is bound to `chassis`."""
        if (ports, localports, chassis) == self._asked:
            return
        self._asked, self.is_confirmed = (ports, localports, chassis), False
        # What left the condition is no longer known, should it come back before the server confirms.
        self.received &= ports
        self.searched = self.searched.intersection(localports)
        needed: set[tuple[str, str | int]] = {("parent_port", name) for name in ports}
        needed.update(("logical_port", name) for name in ports.union(*localports.values()))
        if chassis is not None:
            columns = filter(self._database.columns(BINDINGS).__contains__, ("chassis", "requested_chassis"))
            needed.update((column, chassis) for column in columns)
        if not needed <= self._clauses or len(self._clauses) - len(needed) > _MOST_UNNEEDED:
            self._clauses = needed
            clauses = [[column, "==", as_uuid(value) if isinstance(value, int) else value] for column, value in needed]
            self._database.watch(BINDINGS, clauses)

    def take_confirmation(self) -> bool:
        """Return True once, when the server has sent all that was last asked for."""
        if self._asked is None or self.is_confirmed or not self._database.is_watching(BINDINGS):
            return False
        self.received, self.searched, self.is_confirmed = self._asked[0], frozenset(self._asked[1]), True
        return True
