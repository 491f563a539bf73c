"""The ovn driver's source: snapshots from the Southbound database and the local interfaces."""

from collections.abc import Mapping
from dataclasses import replace

from doorstep.agent.sources.ovn.bindings import TABLE, Binding, Localport, read_row
from doorstep.agent.sources.ovn.condition import Condition
from doorstep.agent.sources.ovn.localports import LocalportSearch
from doorstep.agent.sources.ovn.ports import Joiner, Knowledge
from doorstep.common.changes import Distinct, Ties, changed_keys, patched
from doorstep.common.contracts import records
from doorstep.common.model.ports import Snapshot
from doorstep.common.model.switch import Interface, Switch
from doorstep.common.ovsdb.database import Database

# With monitor_all, other hosts' rows are gathered up, since applying any copies a table of the whole cloud.
_MOST_UNAPPLIED = 1000


class OvnSource:
    def __init__(self, database: Database, monitor_all: bool) -> None:
        self.database = database
        self._monitor_all = monitor_all
        self._rows: dict[int, Binding | Localport] = {}
        self._bindings: Mapping[str, Binding] = {}
        self._localports: Mapping[str, Localport] = {}
        # By name, and None for a row that has gone.
        self._unapplied: dict[str, Binding | Localport | None] = {}
        self._joiner = Joiner()
        self._condition = Condition(database)
        self._search = LocalportSearch(database)
        self._wanted_datapaths = Distinct[frozenset[int], int](iter)
        self._served_datapaths = Distinct[Localport, int](lambda each: [each.datapath])
        self._switch = Switch({}, {}, {}, {})
        # By iface-id, and the interfaces that share one.
        self._interfaces: Mapping[str, Interface] = {}
        self._namesakes = Ties()
        self._snapshot: Snapshot | None = None

    def snapshot(self, switch: Switch) -> Snapshot | None:
        """The same object until something changes. None until all local ports are first known."""
        changed = self._read_changes() | self._search.take_news()
        if switch is not self._switch:
            changed |= self._follow_interfaces(switch)
        changed |= self._condition.take_confirmation() or self._snapshot is None
        while changed:
            self._recompute()
            # A datapath with no localport adds no clause, and so brings no answer from the server.
            changed = self._condition.take_confirmation()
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

    def _recompute(self) -> None:
        self._apply_rows()
        chassis = next(iter(self.database.rows["Chassis"]), None)
        joiner, condition = self._joiner, self._condition
        rows = self._interfaces, self._bindings, self._localports
        joiner.follow(Knowledge(chassis, *rows, condition.received, condition.searched, self._monitor_all))
        if not self._monitor_all:
            wanted = self._wanted_datapaths.follow(joiner.datapaths)
            self._search.want(wanted, self._served_datapaths.follow(self._localports))
            condition.narrow(self._interfaces, joiner.datapaths, self._search.found, chassis)
        if self._snapshot is not None or self._knows_all():
            options = next(iter(self.database.rows["SB_Global"].values()), {}).get("options", {})
            snapshot = Snapshot(joiner.ports, options.get(records.CHANNELS_KEY), joiner.awaited())
            self._snapshot = self._snapshot if snapshot == self._snapshot else snapshot

    def _knows_all(self) -> bool:
        if self._monitor_all:
            return self.database.connected
        wanted = self._wanted_datapaths.follow(self._joiner.datapaths)
        return self._condition.is_confirmed and wanted <= self._condition.searched.keys()

    def _read_changes(self) -> bool:
        changes = self.database.take_changes()
        matters = any(table in ("Chassis", "SB_Global") for table, _ in changes)
        # Forget first: a port can be deleted and made again, under one name, in a single update.
        earlier = {key: self._rows.pop(key, None) for table, key in changes if table == TABLE}
        self._unapplied |= {old.name: None for old in earlier.values() if old}
        for key, old in earlier.items():
            if new := self._read(key, old):
                self._rows[key] = self._unapplied[new.name] = new
            matters |= new is not old and (self._concerns_us(old) or self._concerns_us(new))
        if len(self._unapplied) > _MOST_UNAPPLIED:
            self._apply_rows()
        return matters

    def _apply_rows(self) -> None:
        rows, self._unapplied = self._unapplied, {}
        self._bindings = patched(self._bindings, rows, {k: v for k, v in rows.items() if isinstance(v, Binding)})
        self._localports = patched(self._localports, rows, {k: v for k, v in rows.items() if isinstance(v, Localport)})

    def _read(self, key: int, old: Binding | Localport | None) -> Binding | Localport | None:
        row = self.database.rows[TABLE].get(key)
        new = None if row is None else read_row(row)
        if isinstance(new, Binding) and isinstance(old, Binding) and new.parent == old.parent and not new.tag:
            # northd empties a subport's tag for a moment when it reassigns it.
            new = replace(new, tag=old.tag)
        return old if new == old else new

    def _concerns_us(self, row: Binding | Localport | None) -> bool:
        if isinstance(row, Binding) and self._monitor_all:
            is_awaited = not row.other_chassis.isdisjoint(self.database.rows["Chassis"])
            return row.external or is_awaited or (row.parent or row.name) in self._interfaces
        return row is not None


def _iface_ids(interface: Interface | None) -> list[str]:
    return [interface.iface_id] if interface and interface.iface_id else []
