"""Apply a plan to the host, in the order that keeps every answer right.

1. The flows of a slot that has lost its owner go first.
2. Devices are added, so that the switch and OVN can get on with them.
3. HAProxy and the responder learn identities.
4. What the next agent must know of each port goes in that port's row, and the lease takes in the new plugs.
5. Only identities that HAProxy has confirmed get flows.
6. Connections that are no longer allowed are cut, and slots that have drained are freed.
7. The lease lets go of the plugs that have gone, and devices that are no longer needed go.

The process may die between any two of these. Start-up is an ordinary reconcile.
"""

import contextlib
import pwd
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.host import connections
from doorstep.agent.host.devices import Devices
from doorstep.agent.host.flow_table import FlowTable
from doorstep.agent.host.lease import Lease
from doorstep.agent.host.proxy import Proxy
from doorstep.agent.host.responder import Responder
from doorstep.agent.plan.entries import key_of
from doorstep.agent.plan.flows.syntax import FlowGroups
from doorstep.agent.plan.haproxy.syntax import Environment
from doorstep.agent.plan.host import Plan, plan_host
from doorstep.agent.plan.plugs import owners_in, plugs_of, slot_records
from doorstep.agent.plan.revocation import Connection, forbidden, has_narrowed
from doorstep.agent.plan.slots import SlotPool
from doorstep.agent.snapshot import Port, Services, Skipped, Snapshot, identities_of
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths, records
from doorstep.common.contracts.devices import BRIDGE, GATEWAY_PORT, OUTER_PATCH
from doorstep.common.contracts.grants import without
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import HostError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Switch
from doorstep.hypervisor import daemons
from doorstep.hypervisor.gateway import Gateway
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.database import Database
from doorstep.hypervisor.state import StateDirectory

_DRAIN_SECONDS = 10.0
# Guests wait this long for the Southbound database, before the agent goes by the ports' rows alone.
_SNAPSHOT_SECONDS = 5.0


def audit_seconds(ports: int) -> float:
    """An audit's cost grows with the ports, so a large host has fewer."""
    return max(30.0, 0.12 * ports)


class Outcome(Struct, frozen=True):
    plan: Plan | None = None
    # The identity or the flows of these planned ports are not confirmed.
    unready: frozenset[str] = frozenset()
    # Each step that failed gives one.
    troubles: tuple[Trouble, ...] = ()

    @property
    def is_complete(self) -> bool:
        return self.plan is not None and not self.troubles and not self.unready

    @property
    def served(self) -> int:
        return len(self.plan.ports) - len(self.unready) if self.plan else 0


class Reconciler:
    def __init__(self, settings: Settings, directory: StateDirectory, local: Database, user: pwd.struct_passwd) -> None:
        self.gateway = Gateway(settings.state_path)
        self.proxy = Proxy(directory, settings.manage_services)
        self.responder = Responder(directory, settings.manage_services)
        self.lease = Lease(settings, directory, self.proxy.old_workers)
        self._local, self._user, self._rundir = local, user, settings.ovs_rundir
        self._directory, self._cache, self._records_cache = directory, PortCache(), PortCache()
        # The lease rests on these plugs, by interface.
        self._plugs: Mapping[str, str] = {}
        self._was_restoring = False
        self._planned: tuple[object, Plan] | None = None
        # A new guest waits for three programs. This runs one beside the next step.
        self._beside = ThreadPoolExecutor(1)
        self._devices = Devices(local, self.gateway)
        self._flows = FlowTable(settings.ovs_rundir, BRIDGE)
        self._steering: dict[str, FlowTable] = {}
        # This is None until the slots have been read from the switch.
        self._slots: SlotPool | None = None
        # HAProxy is known to have the identities of these slots, by owner.
        self._confirmed: Mapping[int, int] = {}
        # HAProxy has been given the grants of these channels.
        self._open_channels: frozenset[str] = frozenset()
        # The switch refused the flows of these ports, for these reasons.
        self._refused: dict[Port, str] = {}
        # Connections were last checked under this plan.
        self._swept: Plan | None = None
        self._sweep_due: float | None = 0.0
        self._started_at = time.monotonic()
        self._audit_due = self._started_at + audit_seconds(0)
        self._troubles: list[Trouble] = []

    def has_drifted(self) -> bool:
        """Say whether the host needs a reconcile though no input has changed. This is quick enough for every tick."""
        now = time.monotonic()
        if now >= self._audit_due:
            self._audit_due = now + audit_seconds(len(self._planned[1].ports) if self._planned else 0)
            self._audit()
            return True
        tables = [table.is_intact() for table in (self._flows, *self._steering.values())]
        daemons_up = self.proxy.daemon.is_running() and self.responder.is_connected()
        files_current = self.proxy.files_are_current and self.responder.file_is_current
        sweep_due = self._sweep_due is not None and now >= self._sweep_due
        return sweep_due or not (all(tables) and daemons_up and files_current and self.gateway.exists())

    def reconcile(self, snapshot: Snapshot, switch: Switch, services: Services) -> Outcome:
        self._troubles = []
        self._devices.look_at(switch)
        if self._was_restoring and not switch.is_restoring:
            for table in (self._flows, *self._steering.values()):
                table.close()
        self._was_restoring, workers = switch.is_restoring, self._generation()
        with self._step(Code.GATEWAY):
            self._devices.ensure_gateway()
        if self._slots is None:
            with self._step(Code.FLOWS):
                self._recover(switch)
        if self._slots is None or not self.gateway.namespace:
            return Outcome(troubles=tuple(self._troubles))

        plan = self._plan(self._without_refused(snapshot), switch, services, self._slots)
        self._withdraw(self._slots.cookies_lost_in(plan.slots))
        self._slots = plan.slots
        with self._step(Code.SWITCH):
            self._devices.add_links(plan.veths)
        with self._step(Code.SWITCH):
            self._devices.add_ports(plan.switch_ports)
        routing = self._beside.submit(self.gateway.set_routes, plan.routes)
        self._publish_identities(plan)
        if workers != self._generation():
            self.lease.renew_now()
        with self._step(Code.SWITCH):
            self._store_in_rows(plan, switch, snapshot.remembered.records)
        with self._step(Code.GATEWAY):
            routing.result()
        plugs = plugs_of(plan.ports.values(), switch)
        identities = identities_of(snapshot.ports[port_id] for port_id in plan.ports)
        if self.lease.plugs is not None:
            self.lease.plugs = {*self.lease.plugs, *plugs.values()}
        self.lease.identities |= identities
        unready, refused = self._install_flows(plan, switch)
        with self._step(Code.CONNECTIONS):
            self._sweep(plan)
        if self.proxy.has_maps:
            # A port whose steering could not be changed may still have that of its last plug.
            unsteered = (plan.ports[port_id] for port_id in unready if plan.ports[port_id].steering)
            stuck = plugs_of(unsteered, switch).keys() & self._plugs.keys()
            self._plugs = plugs | {name: self._plugs[name] for name in stuck}
            self.lease.plugs, self.lease.identities = {*self._plugs.values(), *plugs.values()}, identities
        with self._step(Code.SWITCH):
            self._acknowledge(plan, switch, unready)
            # Another device could get the number of one that stale flows still name.
            if all(each.code != Code.FLOWS for each in self._troubles):
                self._devices.keep_only(plan.veths, plan.switch_ports)
        for port_id in refused.keys() & plan.ports.keys():
            if isinstance(port := snapshot.ports[port_id], Port):
                self._refused[port] = f"the switch refuses its flows: {refused[port_id]}"
                # The next pass plans the port as skipped.
                self._sweep_due = 0.0
        return Outcome(plan, unready, tuple(dict.fromkeys(self._troubles)))

    def stand_by(self, switch: Switch | None) -> Outcome:
        """With no snapshot yet, keep what the last agent left serving, but not for a guest that has gone."""
        self._troubles = []
        if switch and BRIDGE in switch.bridges and time.monotonic() - self._started_at > _SNAPSHOT_SECONDS:
            with self._step(Code.FLOWS):
                self._keep_plugged_guests(switch)
        for code, driver in ((Code.HAPROXY, self.proxy), (Code.RESPONDER, self.responder)):
            with self._step(code):
                if self.gateway.exists():
                    driver.revive()
                if failure := driver.daemon.failure():
                    raise HostError(failure)
        return Outcome(troubles=tuple(self._troubles))

    @contextlib.contextmanager
    def _step(self, code: Code) -> Iterator[None]:
        """A step that fails is reported and tried again. It does not stop the others."""
        try:
            yield
        except (HostError, OSError) as error:
            self._troubles.append(Trouble(code, str(error)))

    def _generation(self) -> tuple[int, ...]:
        """This changes with each new process that needs a lease."""
        return self.proxy.daemon.starts, self.proxy.reloads, self.responder.daemon.starts

    def _plan(self, snapshot: Snapshot, switch: Switch, services: Services, slots: SlotPool) -> Plan:
        """A plug takes several passes. In most, a guest's interface or a skipped port is all that has changed."""
        inert = {key: each for key, each in snapshot.ports.items() if isinstance(each, Skipped) and each.is_inert}
        if inert:
            snapshot = replace(snapshot, ports={key: each for key, each in snapshot.ports.items() if key not in inert})
        gateway, user = self.gateway, self._user
        limit, passwords = daemons.descriptor_limit(), str(self._directory.locate(paths.PASSWORDS))
        environment = Environment(gateway.namespace, gateway.ipv6, user.pw_uid, user.pw_gid, limit, passwords)
        inputs = snapshot, replace(switch, interfaces={}), services, environment
        if self._planned is None or self._planned[0] != inputs or self._planned[1].slots != slots:
            self._planned = inputs, plan_host(*inputs, slots, self._cache)
        plan = self._planned[1]
        return replace(plan, skipped={**plan.skipped, **inert})

    def _keep_plugged_guests(self, switch: Switch) -> None:
        if self.lease.plugs is not None and self.lease.plugs <= {each.plug for each in switch.interfaces.values()}:
            return
        pool = self._slots or self._recover(switch)
        owners = {
            each.plug: owners_in(bridge.port_record(self._local, each, records.SLOTS_KEY), each.plug)
            for each in switch.interfaces.values()
        }
        kept = pool.given_to(set().union(*owners.values()) & pool.assigned.keys())
        if lost := pool.assigned.keys() - kept.assigned.keys():
            self._flows.withdraw(pool.cookies_lost_in(kept))
            self.proxy.forget(kept.draining)
            self.responder.forget(map(key_of, lost))
            self._cut([each for each in self._connections() if each.slot in kept.draining])
        self._slots, self.lease.is_for_responder = kept, True
        self.lease.plugs = {plug for plug, each in owners.items() if each}

    def _store_in_rows(self, plan: Plan, switch: Switch, boots: Mapping[str, str]) -> None:
        wanted = {records.BOOT_KEY: boots, records.SLOTS_KEY: slot_records(plan.ports, switch, self._records_cache)}
        edits = [edit for key, each in wanted.items() for edit in bridge.record_edits(self._local, switch, key, each)]
        if edits:
            self._local.transact(edits)

    def _recover(self, switch: Switch) -> SlotPool:
        cookies = self._flows.switch.cookies() if BRIDGE in switch.bridges else []
        self._slots = SlotPool.recovered(cookies, {each.slot for each in self._connections()})
        self._confirmed = self._slots.assigned
        for name, each in switch.own_interfaces.items():
            if name.startswith(OUTER_PATCH):
                self._steering_table(each.bridge)
        return self._slots

    def _without_refused(self, snapshot: Snapshot) -> Snapshot:
        """Skip each port whose flows the switch refused, until the port changes or the next audit."""
        skipped = {p.port_id: p.skipped(why) for p, why in self._refused.items() if snapshot.ports.get(p.port_id) == p}
        return replace(snapshot, ports={**snapshot.ports, **skipped}) if skipped else snapshot

    def _withdraw(self, cookies: set[int]) -> None:
        if cookies:
            self._sweep_due = 0.0
            with self._step(Code.FLOWS):
                self._flows.withdraw(cookies)

    def _publish_identities(self, plan: Plan) -> None:
        # The responder goes first, so that it has a guest's trunks before HAProxy sends it the guest.
        has_table = False
        with self._step(Code.RESPONDER):
            self.responder.set_table(plan.table)
            has_table = True
        if has_table and not self.lease.is_for_responder:
            self.lease.renew_now()
        self.lease.is_for_responder = has_table
        loaded = self.proxy.loaded
        # No guest gets a channel in the form that it had while nobody here used it.
        closed = loaded.outdated(plan.proxy, plan.used_channels - self._open_channels) if loaded else set()
        with self._step(Code.HAPROXY):
            self._set_maps(plan, closed)
        if not (loaded and loaded.will_do_for(plan.proxy, plan.used_channels)):
            with self._step(Code.HAPROXY):
                self.proxy.set_config(plan.proxy)
                if closed:
                    self._set_maps(plan, set())
        if self.proxy.has_maps:
            self._confirmed = plan.slots.assigned
        if not (self.proxy.files_are_current and self.responder.file_is_current):
            self._troubles.append(Trouble(Code.STATE_UNWRITABLE, "HAProxy's or the responder's files are not current"))

    def _set_maps(self, plan: Plan, closed: set[str]) -> None:
        self._open_channels = plan.used_channels - closed
        grants = without(plan.grants_map, closed) if closed else plan.grants_map
        self.proxy.set_maps({paths.SLOTS_MAP: plan.slots_map, paths.GRANTS_MAP: grants})

    def _install_flows(self, plan: Plan, switch: Switch) -> tuple[frozenset[str], dict[str, str]]:
        """Return the ports that are not served, and the switch's reason for each whose flows it refused."""
        groups, unready = plan.flows, {port_id for port_id, each in plan.ports.items() if not each.flows}
        if self._confirmed is not plan.slots.assigned:
            unready.update(
                port_id
                for port_id, each in plan.ports.items()
                if any(self._confirmed.get(slot.owner) != slot.number for slot in each.slots)
            )
            groups = {port_id: flows for port_id, flows in groups.items() if port_id not in unready}
        installed = False
        refused: dict[str, str] = {}
        gateway = switch.own_interfaces.get(GATEWAY_PORT)
        # A frame needs both bridges' flows, in no order, and each bundle takes a program's start.
        applying = self._beside.submit(self._flows.apply, groups) if gateway and gateway.ofport else None
        for name in plan.steering.keys() | self._steering.keys():
            steering = plan.steering.get(name, {})
            if (refusals := self._steer(name, steering, switch)) is None:
                unready |= plan.ports.keys() & steering
            refused |= refusals or {}
        if applying:
            with self._step(Code.FLOWS):
                refused, installed = applying.result() | refused, True
        unready |= plan.ports.keys() & refused
        return frozenset(unready if installed and self.proxy.has_maps else plan.ports), refused

    def _steer(self, name: str, groups: FlowGroups, switch: Switch) -> dict[str, str] | None:
        """Return the switch's refusals, or None if the bridge took no change at all."""
        with self._step(Code.FLOWS):
            refused = self._steering_table(name).apply(groups) if name in switch.bridges else {}
            if not groups:
                self._steering.pop(name).close()
            return refused
        return None

    def _steering_table(self, name: str) -> FlowTable:
        if name not in self._steering:
            self._steering[name] = FlowTable(self._rundir, name, records.STEERING_COOKIE)
        return self._steering[name]

    def _sweep(self, plan: Plan) -> None:
        if self._swept and has_narrowed(self._swept, plan):
            self._sweep_due = 0.0
        if self._sweep_due is not None and time.monotonic() >= self._sweep_due:
            found = self._connections()
            has_guests = any(each.is_open and each.slot not in plan.slots.draining for each in found)
            if doomed := forbidden(found, plan, self.proxy.listeners_in_use() if has_guests else {}):
                found = self._cut(doomed, set(found).difference(doomed))
            # After a failed step, a stale file could bring back a slot's last owner when a daemon restarts.
            self._slots = plan.slots if self._troubles else plan.slots.drained({each.slot for each in found})
            self._sweep_due = time.monotonic() + _DRAIN_SECONDS if self._slots.draining else None
            if not self.proxy.has_maps:
                self._sweep_due = 0.0
        self._swept = plan

    def _connections(self) -> list[Connection]:
        return connections.list_connections(self.gateway.namespace)

    def _cut(self, doomed: list[Connection], spared: Iterable[Connection] = ()) -> list[Connection]:
        """End these connections, and return all that are left."""
        connections.abort(self.gateway.namespace, doomed, spared)
        left = self._connections()
        if survivors := [each for each in set(doomed).intersection(left) if each.is_open]:
            self.proxy.end_sessions([(each.peer, each.peer_port) for each in survivors])
        return left

    def _acknowledge(self, plan: Plan, switch: Switch, unready: frozenset[str]) -> None:
        """Tell Neutron's agent of each port that is now served, or skipped for good."""
        if not plan.steering:
            return
        done = {each.interface for each in plan.skipped.values() if not each.waiting}
        done.update(each.port.interface for port_id, each in plan.ports.items() if port_id not in unready)
        due = (each for name, each in switch.interfaces.items() if not each.is_acknowledged and name in done)
        if operations := bridge.acknowledgements(due):
            self._local.transact(operations)

    def _audit(self) -> None:
        """Look for the rarer damage, which the quick checks cannot see."""
        self._refused.clear()
        self.gateway.recheck()
        self.proxy.recheck()
        self.responder.recheck()
        for table in (self._flows, *self._steering.values()):
            table.audit()
