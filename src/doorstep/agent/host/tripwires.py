"""Keeps the planned tripwires standing in the local OVSDB's server, after the agent's exit too.

They fall with their connection. So an agent that exits leaves it to a keeper, a `cat`, which the next agent
ends once its own tripwires stand.
"""

import logging
import subprocess
from collections.abc import Mapping
from typing import Any

from doorstep.agent.plan.tripwires import Tripwire
from doorstep.common.config.settings import Settings
from doorstep.common.model.difference import difference
from doorstep.common.model.switch import MAC_KEY, VM_KEYS
from doorstep.common.ovsdb import bridge
from doorstep.common.ovsdb.database import Clauses, Operation, as_map, as_uuid, is_row
from doorstep.common.ovsdb.standing import StandingOrders
from doorstep.common.system import daemons
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)


class Tripwires:
    def __init__(self, settings: Settings, directory: StateDirectory) -> None:
        # Over TCP the server would probe the keeper, which cannot answer.
        beside = settings.ovs_rundir / "db.sock"
        remote = f"unix:{beside}" if not settings.ovsdb.startswith("unix:") and beside.exists() else settings.ovsdb
        self._server = StandingOrders("Open_vSwitch", remote)
        self._keeper = daemons.Mark(daemons.TRIPWIRE_KEEPER, directory)
        self._keeper_is_needed = True
        self._wanted: Mapping[str, Tripwire] | None = None
        self._placed: Mapping[str, Tripwire] = {}
        self._orders: dict[str, list[int]] = {}

    def apply(self, wires: Mapping[str, Tripwire]) -> None:
        is_first, self._wanted = self._wanted is None, wires
        if self._server.connect():
            self._start_afresh()
        else:
            self._place(wires, whole=is_first)

    def run(self) -> None:
        if self._server.connect():
            self._start_afresh()
        completed = self._server.take_completed()
        for name in (name for order in completed for name, orders in self._orders.items() if order in orders):
            LOG.warning("another VM took the MAC of %s before its flows were removed; its attachment was cut", name)
        if self._keeper_is_needed and self._server.is_confirmed:
            self._keeper_is_needed = False
            self._keeper.end_processes()

    def wait(self, poller: Any) -> None:
        self._server.wait(poller)

    def leave_standing(self) -> None:
        if not self._orders or (connection := self._server.flushed_socket()) is None:
            return
        self._keeper.end_processes()
        connection.setblocking(True)
        try:
            subprocess.Popen(
                ["cat"],
                stdin=connection.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=self._keeper.environment(),
                start_new_session=True,
            )
        except OSError as error:
            LOG.warning("no tripwire will stand until the next agent starts: %s", error)

    def _start_afresh(self) -> None:
        self._placed, self._orders = {}, {}
        if self._wanted is not None:
            self._place(self._wanted, whole=True)

    def _place(self, wires: Mapping[str, Tripwire], whole: bool) -> None:
        (gone, come), self._placed = difference(self._placed, wires), wires
        outdated = [order for name in gone for order in self._orders.pop(name)]
        for name, wire in come.items():
            self._orders[name] = [self._server.place(each) for each in transactions(wire)]
        for order in outdated:
            self._server.cancel(order)
        if whole:
            self._server.ask_confirmation()


def transactions(wire: Tripwire) -> list[list[Operation]]:
    """The server tries each at every commit. The first wait is one look-up, and spares it the scan in the second."""
    owner = {wire.owner_key: wire.owner} if wire.owner else {}
    # Nova and libvirt name the same VM under different keys.
    same_owner = dict.fromkeys(VM_KEYS, wire.owner) if wire.owner and wire.owner_key in VM_KEYS else owner
    gone = _wait([*is_row(wire.interface), ["external_ids", "includes", as_map(owner)]], "==")
    newcomer = [
        ["external_ids", "includes", as_map({MAC_KEY: wire.mac})],
        ["external_ids", "excludes", as_map(same_owner)],
        *(["_uuid", "!=", as_uuid(twin)] for twin in wire.twins),
    ]
    cut = bridge.detachment(wire.attachment)
    # A number that is asked for shows at once, and any other only when the switch has given it.
    numbers = [[[column, "==", wire.ofport]] for column in ("ofport_request", "ofport")] if wire.ofport else [[]]
    return [[gone, _wait([*newcomer, *number], "!="), cut] for number in numbers]


def _wait(where: Clauses, until: str) -> Operation:
    return {"op": "wait", "table": "Interface", "where": where, "columns": [], "until": until, "rows": []}
