"""Keeps the Southbound monitor narrowed to this host's ports, and makes snapshots from it.

Every clause of the condition is an `==`, which ovsdb-server answers from a hash; a single clause
of another kind makes it try each one on each row. A localport has no column that `==` could
pick, so its name comes from a one-off `select`, and is then watched like any other.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import UUID

from doorstep.changes import Ties, changed_keys, patched
from doorstep.config.settings import Southbound
from doorstep.errors import InputError
from doorstep.model import records
from doorstep.model.channels import Endpoint
from doorstep.model.ports import Snapshot
from doorstep.model.switch import Interface, Switch
from doorstep.ovsdb.database import Clauses, Database, as_uuid, use_resolver, use_tls
from doorstep.ovsdb.resolver import resolve
from doorstep.sources import credentials
from doorstep.sources.ovn import bindings
from doorstep.sources.ovn.bindings import Binding, Localport
from doorstep.sources.ovn.ports import Joiner, Knowledge

_TABLE = "Port_Binding"
# Each select scans the table. Past this many, one that lists every localport's name is cheaper.
_MOST_SELECTS = 8
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 10.0


def locate(settings: Southbound, switch: Switch) -> tuple[str, Sequence[str]]:
    """This host's chassis name, and the servers to connect to."""
    chassis_name = switch.external_ids.get("system-id")
    remotes = settings.remotes or switch.external_ids.get("ovn-remote", "").replace(",", " ").split()
    if not chassis_name:
        raise InputError("the local OVSDB has no external_ids:system-id, which names this chassis")
    if not remotes:
        raise InputError("set [ovn] ovn_sb_connection: the local OVSDB has no external_ids:ovn-remote")
    return chassis_name, remotes


def host_names(remotes: Sequence[str]) -> list[str]:
    hosts = (remote.partition(":")[2].rpartition(":")[0] for remote in remotes if not remote.startswith("unix:"))
    return [host for host in hosts if Endpoint(host, 0).is_name]


def tls_files(settings: Southbound) -> tuple[Path, Path, Path]:
    """The key, certificate and CA for `ssl:` connections, checked."""
    key, certificate, ca_file = settings.private_key, settings.certificate, settings.ca_file
    if not (key and certificate and ca_file):
        raise InputError("an ssl: connection needs [ovn] ovn_sb_private_key, ovn_sb_certificate and ovn_sb_ca_cert")
    credentials.certificate_and_key(certificate, key)
    credentials.authority(ca_file)
    return key, certificate, ca_file


def connect(settings: Southbound, remotes: Sequence[str], chassis_name: str) -> Database:
    if any(remote.startswith("ssl:") for remote in remotes):
        use_tls(*tls_files(settings))
    this_chassis = [["name", "==", chassis_name]]
    return Database(
        "OVN_Southbound",
        remotes,
        {
            _TABLE: bindings.COLUMNS,
            "Chassis": ["name"],
            "Chassis_Private": ["name", "external_ids"],
            "SB_Global": ["nb_cfg", "options"],
        },
        {
            _TABLE: [True] if settings.monitor_all else [],
            "Chassis": this_chassis,
            "Chassis_Private": this_chassis,
        },
        settings.probe_interval,
        retry_ms=(300, 900),
    )


@contextlib.contextmanager
def visit(settings: Southbound, switch: Switch, timeout: float) -> Iterator[tuple[str, Database]]:
    """The chassis name and an open connection, for commands that run once."""
    chassis_name, remotes = locate(settings, switch)
    use_resolver(resolve)
    with contextlib.closing(connect(settings, remotes, chassis_name)) as connection:
        connection.block_until(lambda: connection.connected, timeout)
        yield chassis_name, connection


class OvnSource:
    def __init__(self, database: Database, monitor_all: bool) -> None:
        self.database = database
        self._monitor_all = monitor_all
        self._rows: dict[int, Binding | Localport] = {}
        self._bindings: dict[str, Binding] = {}
        self._localports: dict[str, Localport] = {}
        self._joiner = Joiner()
        self._search = _LocalportSearch(database)
        self._switch = Switch({}, {}, {}, {})
        # By iface-id, and the interfaces that share one.
        self._interfaces: Mapping[str, Interface] = {}
        self._namesakes = Ties()
        self._snapshot: Snapshot | None = None
        # What the condition asks for, and what the server has confirmed: names, and datapaths.
        self._asked: tuple[frozenset[str], frozenset[int], int | None] | None = None
        self._asked_localports: frozenset[str] = frozenset()
        self._received: frozenset[str] = frozenset()
        self._searched: frozenset[int] = frozenset()
        self._confirmed = False

    def snapshot(self, switch: Switch) -> Snapshot | None:
        """The same object until something changes. None until all local ports are first known."""
        changed = self._read_changes() | self._search.take_news()
        if switch is not self._switch:
            changed |= self._follow_interfaces(switch)
        changed |= self._confirm() or self._asked is None
        while changed:
            self._recompute()
            # A datapath with no localport adds no clause, and so brings no answer from the server.
            changed = self._confirm()
        self._search.run()
        return self._snapshot

    def _follow_interfaces(self, switch: Switch) -> bool:
        before, after, bridge = self._switch.interfaces, switch.interfaces, switch.integration_bridge
        changed = changed_keys(before, after) | set(after if bridge != self._switch.integration_bridge else ())
        names = self._namesakes.retie({name: _iface_ids(after.get(name)) for name in changed})
        present = [after[name] for name in names if name in after and after[name].bridge == bridge]
        # A dead interface can linger beside the one that replaced it.
        present.sort(key=lambda each: each.is_open)
        fresh = {iface_id: each for each in present for iface_id in _iface_ids(each)}
        stale = [iface_id for name in names for iface_id in _iface_ids(before.get(name))]
        earlier, self._switch = self._interfaces, switch
        self._interfaces = patched(earlier, stale, fresh)
        return self._interfaces is not earlier

    def _confirm(self) -> bool:
        if self._asked is None or self._confirmed or not self.database.is_watching(_TABLE):
            return False
        self._received, self._searched, _ = self._asked
        self._confirmed = True
        return True

    def _recompute(self) -> None:
        chassis = next(iter(self.database.rows["Chassis"]), None)
        rows = self._bindings.copy(), self._localports.copy()
        joiner = self._joiner
        joiner.follow(Knowledge(chassis, self._interfaces, *rows, self._received, self._searched, self._monitor_all))
        if self._monitor_all:
            self._asked = frozenset(), frozenset(), chassis
            complete = self._confirmed = self.database.connected
        else:
            datapaths = set[int]().union(*joiner.datapaths.values())
            self._search.want(datapaths, {each.datapath for each in self._localports.values()})
            self._narrow(frozenset([*self._interfaces, *joiner.datapaths]), chassis)
            complete = self._confirmed and datapaths <= self._searched
        if complete or self._snapshot is not None:
            options = next(iter(self.database.rows["SB_Global"].values()), {}).get("options", {})
            snapshot = Snapshot(joiner.ports, options.get(records.CHANNELS_KEY), joiner.awaited())
            self._snapshot = self._snapshot if snapshot == self._snapshot else snapshot

    def _narrow(self, names: frozenset[str], chassis: int | None) -> None:
        found = self._search.found
        asked = names, frozenset(found), chassis
        localports = frozenset(name for each in found.values() for name in each)
        if (asked, localports) == (self._asked, self._asked_localports):
            return
        self._asked, self._asked_localports, self._confirmed = asked, localports, False
        # What left the condition is no longer known, should it come back before the server confirms.
        self._received &= names
        self._searched &= asked[1]
        clauses: Clauses = [["logical_port", "==", name] for name in sorted(names | localports)]
        clauses += [["parent_port", "==", name] for name in sorted(names)]
        if chassis is not None:
            columns = filter(self.database.columns(_TABLE).__contains__, ("chassis", "requested_chassis"))
            clauses += [[column, "==", as_uuid(chassis)] for column in columns]
        self.database.watch(_TABLE, clauses)

    def _read_changes(self) -> bool:
        matters = False
        changes = self.database.take_changes()
        # Forget first: a port can be deleted and made again, under one name, in a single update.
        earlier = {key: self._rows.pop(key, None) for table, key in changes if table == _TABLE}
        for gone in filter(None, earlier.values()):
            (self._localports if isinstance(gone, Localport) else self._bindings).pop(gone.name, None)
        for key, old in earlier.items():
            row = self.database.rows[_TABLE].get(key)
            new = None if row is None else bindings.read_row(row)
            if isinstance(new, Binding) and isinstance(old, Binding) and new.parent == old.parent and not new.tag:
                # northd empties a subport's tag for a moment when it reassigns it.
                new = replace(new, tag=old.tag)
            new = old if new == old else new
            if isinstance(new, Localport):
                self._rows[key] = self._localports[new.name] = new
            elif new:
                self._rows[key] = self._bindings[new.name] = new
            matters |= new is not old and (self._concerns_us(old) or self._concerns_us(new))
        return matters or any(table in ("Chassis", "SB_Global") for table, _ in changes)

    def _concerns_us(self, row: Binding | Localport | None) -> bool:
        if isinstance(row, Binding) and self._monitor_all:
            is_awaited = not row.other_chassis.isdisjoint(self.database.rows["Chassis"])
            return row.external or is_awaited or (row.parent or row.name) in self._interfaces
        return row is not None


def _iface_ids(interface: Interface | None) -> list[str]:
    return [interface.iface_id] if interface and interface.iface_id else []


class _LocalportSearch:
    """Finds the names of the localports on some datapaths, and looks again while one has none."""

    def __init__(self, database: Database) -> None:
        self.found: dict[int, tuple[str, ...]] = {}
        self._database = database
        self._wanted: set[int] = set()
        # For each datapath that lacks a metadata port: when to look again, and the wait after that.
        self._due: dict[int, tuple[float, float]] = {}
        self._in_flight: set[int] = set()
        self._news = False

    def want(self, datapaths: set[int], served: set[int]) -> None:
        self._wanted = datapaths
        self.found = {datapath: names for datapath, names in self.found.items() if datapath in datapaths}
        lacking = datapaths - (served & self.found.keys())
        self._due = {each: self._due.get(each, (0.0, _FIRST_RETRY_SECONDS)) for each in lacking}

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
        select = {"op": "select", "table": _TABLE, "columns": ["logical_port", "datapath"]}
        operations = [{**select, "where": [*where, ["type", "==", "localport"]]} for where in filters]
        self._database.submit(operations, lambda results: self._answered(batch, results))

    def _answered(self, batch: list[int], results: list[Any] | None) -> None:
        self._in_flight.difference_update(batch)
        if results is None:
            return
        names: dict[int, list[str]] = {datapath: [] for datapath in batch if datapath in self._wanted}
        for row in (row for result in results for row in result["rows"]):
            names.get(UUID(row["datapath"][1]).int, []).append(row["logical_port"])
        for datapath, each in names.items():
            self._news |= self.found.get(datapath) != tuple(sorted(each))
            self.found[datapath] = tuple(sorted(each))
