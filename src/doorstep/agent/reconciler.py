"""Applies a plan to the host, in the order that keeps every answer right.

1. The flows of a slot that has lost its owner go first.
2. Devices are added, so that the switch and OVN can get on with them.
3. HAProxy and the responder learn identities.
4. Only identities that HAProxy has confirmed get flows, and tripwires go before them.
5. Connections that are no longer allowed are cut. A freed slot stays reserved until it has none.
6. Devices that are no longer needed go.

The process may die between any two of these. Start-up is an ordinary reconcile.
"""

import contextlib
import pwd
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from doorstep.agent.host import connections
from doorstep.agent.host.devices import Devices
from doorstep.agent.host.flow_table import FlowTable
from doorstep.agent.host.proxy import Proxy
from doorstep.agent.host.responder import Responder
from doorstep.agent.host.tripwires import Tripwires
from doorstep.agent.plan import slots, wiring
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.host import FlowGroups, Offer, Plan, Planner
from doorstep.agent.plan.revocation import Connection, forbidden, retired_ports
from doorstep.common.changes import Gathered, changed_keys
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import records
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.model.ports import Snapshot
from doorstep.common.model.switch import BRIDGE, Interface, Switch
from doorstep.common.ovsdb import bridge
from doorstep.common.ovsdb.local import LocalDatabase
from doorstep.common.system import daemons, state
from doorstep.common.system.gateway import Gateway
from doorstep.common.system.state import StateDirectory

_DRAIN_SECONDS = 10.0
_AUDIT_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan | None = None
    # The plan's guests whose identity or flows are not confirmed.
    unready: frozenset[str] = frozenset()
    # One for each step that failed, named by its code.
    troubles: tuple[Trouble, ...] = ()

    @property
    def is_complete(self) -> bool:
        return self.plan is not None and not self.troubles and not self.unready

    @property
    def served(self) -> int:
        return len(self.plan.guests) - len(self.unready) if self.plan else 0


class Reconciler:
    def __init__(
        self, settings: Settings, directory: StateDirectory, local: LocalDatabase, user: pwd.struct_passwd
    ) -> None:
        self.gateway = Gateway(settings.state_path)
        self.proxy = Proxy(directory, settings.manage_services)
        self.responder = Responder(directory, settings.manage_services)
        self.tripwires = Tripwires(settings, directory)
        self._local, self._user, self._rundir = local, user, settings.ovs_rundir
        self._planner = Planner()
        self._devices = Devices(local, self.gateway)
        self._unacknowledged = Gathered[Interface, Interface](
            lambda each: {each.name: each} if bridge.lacks_receipt(each) else {}
        )
        self._flows = FlowTable(settings.ovs_rundir, BRIDGE)
        self._steering: dict[str, FlowTable] = {}
        self._plan: Plan | None = None
        # Claim to slot, for all that may have flows. None until they have been read from the switch.
        self._held: Mapping[int, int] | None = None
        self._confirmed: Mapping[int, int] = {}
        self._draining: set[int] = set()
        # The last plan under which connections were checked.
        self._swept: Plan | None = None
        self._sweep_due: float | None = 0.0
        self._audit_due = time.monotonic() + _AUDIT_SECONDS
        self._troubles: list[Trouble] = []

    def has_drifted(self) -> bool:
        """Whether the host needs a reconcile though no input has changed. Quick enough for every tick."""
        now = time.monotonic()
        if now >= self._audit_due:
            self._audit_due = now + _AUDIT_SECONDS
            self._audit()
            return True
        tables = [table.is_intact() for table in (self._flows, *self._steering.values())]
        services_up = self.proxy.service.is_running() and self.responder.is_connected()
        files_current = self.proxy.files_are_current and self.responder.file_is_current
        sweep_due = self._sweep_due is not None and now >= self._sweep_due
        return sweep_due or not (all(tables) and services_up and files_current and self.gateway.exists())

    def reconcile(self, snapshot: Snapshot, switch: Switch, offer: Offer) -> Outcome:
        self._troubles = []
        self._devices.look_at(switch)
        with self._step("gateway"):
            self._devices.ensure_gateway()
        if self._held is None:
            with self._step("flows"):
                self._adopt(switch)
        if self._held is None or not self.gateway.namespace:
            return Outcome(None, frozenset(), tuple(self._troubles))

        gateway, user = self.gateway, self._user
        environment = Environment(gateway.namespace, gateway.ipv6, user.pw_uid, user.pw_gid, daemons.descriptor_limit())
        plan = self._planner.plan(snapshot, switch, offer, environment, self._held, self._draining)
        self._withdraw(plan, self._held)
        with self._step("switch"):
            self._devices.add_links(plan.veths)
        with self._step("switch"):
            self._devices.add_ports(plan.plugs)
        self._publish_identities(plan)
        with self._step("gateway"):
            self.gateway.set_routes(plan.routes)
        self.tripwires.apply(plan.tripwires)
        unready = self._install_flows(plan, switch)
        with self._step("connections"):
            self._sweep(plan)
        with self._step("switch"):
            self._acknowledge(plan, switch, unready)
            self._devices.keep_only(plan.veths, plan.plugs)
        self._plan = plan
        return Outcome(plan, unready, tuple(dict.fromkeys(self._troubles)))

    def keep_services_up(self) -> None:
        """With no snapshot yet, they run from the files that the last agent left."""
        with contextlib.suppress(HostError):
            if self.gateway.exists():
                self.proxy.revive()
                self.responder.revive()

    @contextlib.contextmanager
    def _step(self, code: str) -> Iterator[None]:
        """A step that fails is reported and tried again. It does not stop the others."""
        try:
            yield
        except (HostError, OSError) as error:
            self._troubles.append(Trouble(code, str(error)))

    def _adopt(self, switch: Switch) -> None:
        held = slots.from_cookies(self._flows.cookies()) if BRIDGE in switch.bridges else {}
        self._draining = {each.slot for each in connections.list_connections(self.gateway.namespace)}
        self._draining -= set(held.values())
        self._held = self._confirmed = held
        for name, each in switch.own_interfaces.items():
            if wiring.is_outer_patch(name):
                self._steering_table(each.bridge)

    def _withdraw(self, plan: Plan, held: Mapping[int, int]) -> None:
        freed = {claim: held[claim] for claim in changed_keys(held, plan.slots) if claim not in plan.slots}
        self._held = plan.slots
        if not freed:
            return
        self._draining.update(freed.values())
        self._sweep_due = 0.0
        before = self._plan.guests if self._plan else {}
        owners = changed_keys(before, plan.guests) & before.keys()
        with self._step("flows"):
            self._flows.withdraw({slots.cookie(*each) for each in freed.items()}, owners)

    def _publish_identities(self, plan: Plan) -> None:
        # The responder goes first, so that it has a guest's trunks before HAProxy sends it the guest.
        with self._step("responder"):
            self.responder.set_table(plan.responder_table)
        with self._step("haproxy"):
            self.proxy.set_maps({state.GUESTS_MAP: plan.guests_map, state.GRANTS_MAP: {"all": plan.grants}})
        if self._swept and (ports := retired_ports(self._swept.listeners, plan.listeners)):
            # Before the reload, while all that is on these ports is the old channel's.
            with self._step("connections"):
                self._cut([each for each in connections.list_connections(self.gateway.namespace) if each.port in ports])
        with self._step("haproxy"):
            self.proxy.set_config(plan.proxy)
        if self.proxy.has_maps:
            self._confirmed = plan.slots
        if not (self.proxy.files_are_current and self.responder.file_is_current):
            self._troubles.append(Trouble("state_unwritable", "cannot write the state files; is the disk full?"))

    def _install_flows(self, plan: Plan, switch: Switch) -> frozenset[str]:
        """Returns the guests that are not served."""
        groups, unready = plan.flows, set(plan.flowless)
        if self._confirmed is not plan.slots:
            confirmed = self._confirmed.items()
            unready.update(
                port_id
                for port_id, guest in plan.guests.items()
                if any((lease.claim, lease.slot) not in confirmed for lease in guest.leases)
            )
            groups = {owner: flows for owner, flows in groups.items() if owner not in unready}
        installed = False
        if wiring.GATEWAY_PORT in switch.own_interfaces and switch.own_interfaces[wiring.GATEWAY_PORT].ofport:
            with self._step("flows"):
                self._flows.apply(groups)
                installed = True
        for name in plan.steering.keys() | self._steering.keys():
            if not self._steer(name, plan.steering.get(name, {}), switch):
                unready |= plan.guests.keys() & plan.steering.get(name, ())
        return frozenset(unready if installed and self.proxy.has_maps else plan.guests)

    def _steer(self, name: str, groups: FlowGroups, switch: Switch) -> bool:
        with self._step("flows"):
            if name in switch.bridges:
                self._steering_table(name).apply(groups)
            if not groups:
                self._steering.pop(name).close()
            return True
        return False

    def _steering_table(self, name: str) -> FlowTable:
        if name not in self._steering:
            self._steering[name] = FlowTable(self._rundir, name, records.STEERING_COOKIE)
        return self._steering[name]

    def _sweep(self, plan: Plan) -> None:
        earlier = self._swept
        if earlier and earlier.grants is not plan.grants and not earlier.grants.keys() <= plan.grants.keys():
            self._sweep_due = 0.0
        if self._sweep_due is not None and time.monotonic() >= self._sweep_due:
            found = connections.list_connections(self.gateway.namespace)
            if doomed := forbidden(found, plan.guests.values(), plan.listeners):
                found = self._cut(doomed)
            # A stale file could bring back a slot's last owner when HAProxy or the responder restarts.
            if not self._troubles:
                self._draining &= {each.slot for each in found}
            self._sweep_due = time.monotonic() + _DRAIN_SECONDS if self._draining else None
            if not self.proxy.has_maps:
                self._sweep_due = 0.0
        self._swept = plan

    def _cut(self, doomed: list[Connection]) -> list[Connection]:
        """Returns the connections that are left."""
        connections.abort(self.gateway.namespace, doomed)
        left = connections.list_connections(self.gateway.namespace)
        if survivors := [each for each in set(doomed).intersection(left) if each.is_open]:
            self.proxy.end_sessions([(each.peer, each.peer_port) for each in survivors])
        return left

    def _acknowledge(self, plan: Plan, switch: Switch, unready: frozenset[str]) -> None:
        if plan.steering and (lacking := self._unacknowledged.follow(switch.interfaces)):
            done = {each.interface for each in plan.skipped.values() if not each.waiting}
            done.update(
                name for name in lacking if name in plan.plugged and plan.plugged[name].port.port_id not in unready
            )
            if operations := [bridge.receipt(each) for name, each in lacking.items() if name in done]:
                self._local.database.transact(operations)

    def _audit(self) -> None:
        """Looks for the rarer damage, which the quick checks cannot see."""
        self.gateway.doubt()
        self.proxy.doubt()
        self.responder.doubt()
        for table in (self._flows, *self._steering.values()):
            with contextlib.suppress(HostError):
                table.audit()
