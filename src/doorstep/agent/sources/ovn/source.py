"""Take snapshots from the Southbound database and the local interfaces."""

import threading
import time
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

from msgspec.structs import replace

from doorstep.agent.snapshot import Port, Snapshot, identities_of
from doorstep.agent.sources.ovn.bindings import Binding, Localport, read_row
from doorstep.agent.sources.ovn.condition import Condition
from doorstep.agent.sources.ovn.localports import LocalportSearch
from doorstep.agent.sources.ovn.migrations import Migrations
from doorstep.agent.sources.ovn.ports import Knowledge, join, may_be_local
from doorstep.common.config.settings import Southbound
from doorstep.common.contracts import records
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Interface, Switch
from doorstep.hypervisor.ovsdb import southbound
from doorstep.hypervisor.ovsdb.southbound import BINDINGS

# A change of leader, or a restart of the server, takes less than this.
_STALE_SECONDS = 5.0


class OvnSource:
    driver = "ovn"

    def __init__(self, settings: Southbound, remotes: Sequence[str], chassis_name: str) -> None:
        self._settings, self.database = settings, southbound.connect(settings, remotes, chassis_name)
        self._condition = Condition(self.database)
        self._search = LocalportSearch(self.database)
        self._migrations = Migrations(self.database, chassis_name)
        self.leaving = frozenset[str]()
        self._cache = PortCache()
        self._rows: dict[int, Binding | Localport] = {}
        self._switch = Switch({}, {}, {}, {})
        # These are the integration bridge's interfaces, by iface-id.
        self._interfaces: Mapping[str, Interface] = {}
        self._served: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._identities: Set[Hashable] = frozenset()
        self._connected_at = time.monotonic()
        # Whoever uses the database holds this, since the lease's thread does too.
        self.lock = threading.Lock()

    def snapshot(self, switch: Switch) -> Snapshot | None:
        with self.lock:
            return self._follow(switch)

    def identities(self) -> Set[Hashable]:
        """Neutron can delete a port, and give its addresses to another, while its interface is still plugged."""
        with self.lock:
            if self._snapshot is not None:
                self._follow(self._switch)
            return self._identities

    def tell_boots(self, boots: Mapping[str, int]) -> None:
        with self.lock:
            self._migrations.tell(boots)

    def _follow(self, switch: Switch) -> Snapshot | None:
        self.database.run()
        changed = self._read_changes() | self._search.take_news()
        if switch is not self._switch:
            earlier, self._switch, self._interfaces = self._interfaces, switch, _by_iface_id(switch)
            changed |= self._interfaces != earlier
        changed |= self._condition.take_confirmation() or self._snapshot is None
        while changed:
            self._recompute()
            # A datapath with no localport adds no clause, and so brings no answer from the server.
            changed = self._condition.take_confirmation()
        self._search.run()
        if self.database.connected:
            self._connected_at = time.monotonic()
        is_stale = time.monotonic() - self._connected_at > _STALE_SECONDS
        if self._snapshot and self._snapshot.is_stale != is_stale:
            self._snapshot = replace(self._snapshot, is_stale=is_stale)
        return self._snapshot

    def wait(self, poller: Any) -> None:
        with self.lock:
            self.database.wait(poller)

    def troubles(self) -> list[Trouble]:
        message = f"no connection to the Southbound database at {self.database.remotes}; known ports are served"
        return [] if self.database.connected else [Trouble(Code.SOUTHBOUND_AWAY, message, self.database.remotes)]

    def _chassis(self) -> int | None:
        return next(iter(self.database.rows["Chassis"]), None)

    def _recompute(self) -> None:
        chassis, condition, has_all = self._chassis(), self._condition, self._settings.monitor_all
        rows = self._rows.values()
        bindings = [each for each in rows if isinstance(each, Binding)]
        localports = [each for each in rows if isinstance(each, Localport)]
        arrived = (None, None) if has_all else (condition.received, condition.searched)
        joined = join(Knowledge(chassis, self._interfaces, bindings, localports, self._served, *arrived), self._cache)
        self._served = {name for name, each in joined.ports.items() if isinstance(each, Port)}
        self.leaving = joined.leaving
        self._migrations.listen_to(joined.sources)
        knows_all = self.database.connected
        if not has_all:
            self._search.want(joined.datapaths, {each.datapath for each in localports})
            # A port and its network's metadata port then cost the server one change, not two.
            if not self._search.expects_names:
                condition.narrow(joined.names.union(self._interfaces), self._search.found, chassis)
            knows_all = condition.is_confirmed and joined.datapaths <= condition.searched
        if self._snapshot is not None or knows_all:
            options = next(iter(self.database.rows["SB_Global"].values()), {}).get("options", {})
            carried = {key: at for key, at in self._migrations.heard().items() if key in joined.ports}
            snapshot = Snapshot(joined.ports, options.get(records.CHANNELS_KEY), joined.awaited, carried=carried)
            if snapshot != self._snapshot:
                self._snapshot, self._identities = snapshot, identities_of(joined.ports.values())

    def _read_changes(self) -> bool:
        """Parse the rows that changed, and return whether any concerns this host."""
        matters = False
        for table, key in self.database.take_changes():
            if table != BINDINGS:
                # A second row of Chassis_Private is that of a host which is sending a VM here.
                matters |= table != "Chassis_Private" or len(self.database.rows[table]) > 1
                continue
            old, row = self._rows.pop(key, None), self.database.rows[BINDINGS].get(key)
            new = None if row is None else read_row(row)
            if isinstance(new, Binding) and isinstance(old, Binding) and new.parent == old.parent and not new.tag:
                # northd empties a subport's tag for a moment when it reassigns it.
                new = replace(new, tag=old.tag)
            if new:
                self._rows[key] = new
            matters |= new != old and (self._concerns_us(old) or self._concerns_us(new))
        return matters

    def _concerns_us(self, row: Binding | Localport | None) -> bool:
        if isinstance(row, Binding) and self._settings.monitor_all:
            return may_be_local(row, self._chassis(), self._interfaces)
        return row is not None


def _by_iface_id(switch: Switch) -> dict[str, Interface]:
    found: dict[str, Interface] = {}
    bridge = switch.integration_bridge
    for each in switch.interfaces.values():
        if each.iface_id and each.bridge == bridge:
            other = found.setdefault(each.iface_id, each)
            # A dead interface can linger beside the one that replaced it.
            if other is not each and (each.is_open, each.name) > (other.is_open, other.name):
                found[each.iface_id] = each
    return found
