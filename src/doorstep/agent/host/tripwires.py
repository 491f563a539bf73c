"""Keep the planned tripwires standing in the local OVSDB's server, however the agent ends.

They fall with their connection. So each connection is shared with a keeper, a `sleep` that outlives the
agent and never reads. The next agent ends it once its own tripwires stand.
"""

import logging
import subprocess
from collections.abc import Mapping
from typing import Any

from doorstep.agent.plan.tripwires import Tripwire
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.devices import BRIDGE, MARKER_PORT, SwitchPort
from doorstep.common.contracts.paths import TRIPWIRES_LOCK
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.model.difference import difference
from doorstep.common.model.switch import MAC_KEY, VM_KEYS
from doorstep.common.ovsdb import bridge
from doorstep.common.ovsdb.database import Clauses, Operation, as_map, as_uuid, edit_map, is_row
from doorstep.common.ovsdb.standing import StandingOrders
from doorstep.common.system import daemons
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
_FOUND_KEY = "doorstep:found"


class Tripwires:
    def __init__(self, settings: Settings, directory: StateDirectory) -> None:
        # Over TCP the server would probe the keeper, which cannot answer.
        beside = settings.ovs_rundir / "db.sock"
        remote = f"unix:{beside}" if not settings.ovsdb.startswith("unix:") and beside.exists() else settings.ovsdb
        self._remote, self._server = remote, StandingOrders("Open_vSwitch", remote, TRIPWIRES_LOCK)
        self._mark = daemons.Mark(daemons.TRIPWIRE_KEEPER, directory)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._keeper_failure = ""
        self._has_older_keepers = True
        self._wanted: Mapping[str, Tripwire] = {}
        self._is_whole = False
        self._placed: Mapping[str, Tripwire] = {}
        self._orders: dict[str, int] = {}

    def apply(self, wires: Mapping[str, Tripwire], is_whole: bool = True) -> None:
        """Until a set covers every guest that has flows, the last agent's tripwires stay too."""
        self._wanted, self._is_whole = wires, is_whole
        self._place()

    def run(self) -> None:
        self._place()
        completed = self._server.take_completed()
        for name in (name for done in completed for name, order in self._orders.items() if order == done):
            LOG.warning("another VM took the MAC of %s before its flows were removed; they were stopped", name)
        if self._has_older_keepers and self._server.is_confirmed and self._keeper:
            self._has_older_keepers = False
            self._mark.end_processes(self._mark.processes() - {self._keeper.pid})

    def wait(self, poller: Any) -> None:
        self._server.wait(poller)

    def troubles(self) -> list[Trouble]:
        if not self._wanted:
            return []
        if self._server.connection() is None:
            return [Trouble(Code.TRIPWIRES_DOWN, f"no tripwire stands, for want of a connection to {self._remote}")]
        reason = self._server.failure or self._keeper_failure
        return [Trouble(Code.TRIPWIRES_DOWN, f"tripwires cannot be relied on: {reason}")] if reason else []

    def flush(self) -> None:
        """Send the server all that is still queued, before the agent exits."""
        self._server.flush()

    def _place(self) -> None:
        if self._server.connect():
            self._placed, self._orders, self._has_older_keepers = {}, {}, True
            if self._keeper:
                # Its connection is dead, or has tripwires that are no longer kept up to date.
                self._keeper.kill()
                self._keeper.wait()
        if (self._wanted or self._is_whole) and (self._keeper is None or self._keeper.poll() is not None):
            self._start_keeper()
        if self._placed is not self._wanted:
            (gone, come), self._placed = difference(self._placed, self._wanted), self._wanted
            outdated = [self._orders.pop(name) for name in gone]
            for name, wire in come.items():
                self._orders[name] = self._server.place(transaction(wire))
            for order in outdated:
                self._server.cancel(order)
        if self._is_whole:
            self._server.ask_confirmation()

    def _start_keeper(self) -> None:
        if connection := self._server.connection():
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"}
            try:
                self._keeper = subprocess.Popen(
                    ["sleep", "infinity"],
                    stdin=connection.fileno(),
                    env=self._mark.environment(),
                    start_new_session=True,
                    **quiet,
                )
                self._keeper_failure = ""
            except OSError as error:
                self._keeper_failure = f"they would fall with the agent, since `sleep` cannot be run: {error.strerror}"


def transaction(wire: Tripwire) -> list[Operation]:
    """The server tries this at every commit. The first wait is one look-up, and spares it the scans that follow."""
    owner = {wire.owner_key: wire.owner} if wire.owner else {}
    # Nova and libvirt name the same VM under different keys.
    same_owner = dict.fromkeys(VM_KEYS, wire.owner) if wire.owner and wire.owner_key in VM_KEYS else owner
    gone = _wait([*is_row(wire.interface), ["external_ids", "includes", as_map(owner)]], "==")
    same_mac = ["external_ids", "includes", as_map({MAC_KEY: wire.mac})]
    newcomer = [
        ["external_ids", "excludes", as_map(same_owner)],
        *(["_uuid", "!=", as_uuid(twin)] for twin in wire.twins),
    ]
    name, peer = f"{MARKER_PORT}{wire.marker}", f"{MARKER_PORT}{wire.marker}p"
    cut = [
        # The name must be free, since an earlier agent's tripwire may have been first.
        _wait([["name", "==", name]], "=="),
        *bridge.port_addition(name, SwitchPort(BRIDGE, peer, ofport=wire.marker), "marker"),
        *bridge.port_addition(peer, SwitchPort(BRIDGE, name), "peer"),
    ]
    if not wire.ofport:
        return [gone, _wait([same_mac, *newcomer], "!="), *cut]
    # The flows serve any MAC at this number, which the switch itself gives to no other port for an hour.
    asks, has = [*newcomer, ["ofport_request", "==", wire.ofport]], [same_mac, *newcomer, ["ofport", "==", wire.ofport]]
    return [gone, *_wait_for_either(asks, has), *cut]


def _wait_for_either(*kinds: Clauses) -> list[Operation]:
    """A wait knows no "or". So rows of each kind get a key, which is gone again before anyone else can see it."""
    found = [["external_ids", "includes", as_map({_FOUND_KEY: ""})]]
    marking = [edit_map("Interface", where, "external_ids", {_FOUND_KEY: ""}) for where in kinds]
    return [*marking, _wait(found, "!="), edit_map("Interface", found, "external_ids", {_FOUND_KEY: None})]


def _wait(where: Clauses, until: str) -> Operation:
    return {"op": "wait", "table": "Interface", "where": where, "columns": [], "until": until, "rows": []}
