"""Find the names of metadata ports. No column of a localport says whose it is in a way that `==` could pick."""

import time
from collections.abc import Mapping, Set
from typing import Any
from uuid import UUID

from doorstep.hypervisor.ovsdb.database import Database, as_uuid
from doorstep.hypervisor.ovsdb.southbound import BINDINGS

# Each select scans the table. Past this many, one that lists every localport's name is cheaper.
_MOST_SELECTS = 8
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 10.0


class LocalportSearch:
    """It looks once on each datapath, and again while one has no metadata port."""

    def __init__(self, database: Database) -> None:
        # These are by datapath. The mapping is replaced, never changed.
        self.found: Mapping[int, tuple[str, ...]] = {}
        self._database = database
        # The first look has not ended on the new ones.
        self._wanted = self._new = frozenset[int]()
        # Each datapath that lacks a metadata port maps to the time of the next look, and the wait after that.
        self._due: dict[int, tuple[float, float]] = {}
        self._in_flight: set[int] = set()
        self._news = False

    def want(self, datapaths: frozenset[int], having_one: Set[int]) -> None:
        self._new = (self._new & datapaths) | (datapaths - self._wanted)
        self._wanted = datapaths
        self.found = {each: names for each, names in self.found.items() if each in datapaths}
        lacking = datapaths - (self.found.keys() & having_one)
        self._due = {each: self._due.get(each, (0.0, _FIRST_RETRY_SECONDS)) for each in lacking}

    @property
    def expects_names(self) -> bool:
        return bool(self._new)

    def take_news(self) -> bool:
        news, self._news = self._news, False
        return news

    def run(self) -> None:
        now = time.monotonic()
        batch = [each for each, (due, _) in self._due.items() if due <= now and each not in self._in_flight]
        if not batch or not self._database.connected:
            return
        for datapath in batch:
            wait = self._due[datapath][1]
            self._due[datapath] = now + wait, min(wait * 1.25, _LAST_RETRY_SECONDS)
        self._in_flight.update(batch)
        filters = [[["datapath", "==", as_uuid(each)]] for each in batch] if len(batch) <= _MOST_SELECTS else [[]]
        select = {"op": "select", "table": BINDINGS, "columns": ["logical_port", "datapath"]}
        operations = [{**select, "where": [*where, ["type", "==", "localport"]]} for where in filters]
        self._database.submit(operations, lambda results: self._answered(batch, results))

    def _answered(self, batch: list[int], results: list[Any] | None) -> None:
        self._in_flight.difference_update(batch)
        self._news |= not self._new.isdisjoint(batch)
        self._new = self._new.difference(batch)
        if results is None:
            return
        names: dict[int, list[str]] = {datapath: [] for datapath in batch if datapath in self._wanted}
        for row in (row for result in results for row in result["rows"]):
            names.get(UUID(row["datapath"][1]).int, []).append(row["logical_port"])
        found = {**self.found, **{datapath: tuple(sorted(each)) for datapath, each in names.items()}}
        self._news |= found != self.found
        self.found = found
