"""Plans the host's ports: slots, attachments, flows and identities."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from doorstep.agent.plan import identity, slots, steering, wiring
from doorstep.agent.plan.flows import Flow, Lease, port_flows
from doorstep.agent.plan.wiring import GATEWAY_PORT, Attachment
from doorstep.common.changes import Distinct, Memo, Ties, changed_keys, patched
from doorstep.common.contracts.table import Json
from doorstep.common.model.addresses import USUAL_MTU, slot_prefix
from doorstep.common.model.ports import BridgePort, MetadataPort, Port, Skipped, Snapshot


@dataclass(frozen=True, slots=True)
class Guest:
    """All that the host needs for one port."""

    port: Port
    leases: tuple[Lease, ...]
    attachment: Attachment
    key: str
    map_entries: Mapping[str, str]
    table_entry: Json
    routes: Mapping[str, int]
    # Until the switch has numbered the attachment and the gateway, there are no flows but a fence.
    flows: tuple[Flow, ...]
    steering: tuple[Flow, ...]


@dataclass(frozen=True, slots=True)
class GuestsPlan:
    guests: Mapping[str, Guest]
    skipped: Mapping[str, Skipped]
    # Claim to slot.
    slots: Mapping[int, int]
    attachments: frozenset[Attachment]
    trunks: Mapping[str, Json]


@dataclass(frozen=True, slots=True)
class Context:
    """What the plan depends on besides the ports."""

    secret: str
    subports_inherit: bool
    integration_bridge: str
    # Of Doorstep's own interfaces, by name.
    ofports: Mapping[str, int]
    held_slots: Mapping[int, int]
    reserved_slots: Container[int]

    @property
    def options(self) -> tuple[str, bool, str]:
        return self.secret, self.subports_inherit, self.integration_bridge


class GuestsPlanner:
    """A pure function of its arguments. It is an object only to plan again no port that a change cannot reach."""

    def __init__(self) -> None:
        self._last = GuestsPlan({}, {}, {}, frozenset(), {})
        self._ports: Mapping[str, Port | Skipped] = {}
        # None when the next plan must be made whole.
        self._context: Context | None = None
        self._ties = Ties()
        self._subport = Memo(_with_identity_of)
        self._basics = Memo(_basics)
        self._guest = Memo(_guest)
        self._trunks = Memo(identity.trunks_entry)
        self._in_use = Distinct[Guest, Attachment](lambda guest: [guest.attachment])
        self._attachments = Memo(_attachments)

    def plan(self, snapshot: Snapshot, context: Context) -> GuestsPlan:
        ports = snapshot.ports
        changed = changed_keys(self._ports, ports)
        renumbered = self._renumbered(context)
        changed.update(ports if renumbered is None else renumbered)
        stale = self._ties.retie({port_id: _ties_of(ports.get(port_id)) for port_id in changed})
        self._ports, self._context = ports, context
        self._last = self._replan(stale, snapshot, context, whole=renumbered is None)
        return self._last

    def _renumbered(self, context: Context) -> list[str] | None:
        """The ports whose attachment has new OpenFlow numbers, or None if the change concerns all."""
        before = self._context
        if before is None or (before.options, context.held_slots) != (context.options, self._last.slots):
            return None
        names = changed_keys(before.ofports, context.ofports)
        if GATEWAY_PORT in names:
            return None
        guests = self._last.guests.items() if names else ()
        return [key for key, each in guests if each.attachment.outer in names or each.attachment.inner in names]

    def _replan(self, stale: list[str], snapshot: Snapshot, context: Context, whole: bool) -> GuestsPlan:
        last = self._last
        ports, skipped = self._admit(stale, snapshot.ports, context.subports_inherit)
        basics = [self._basics(port.port_id, port, context.integration_bridge) for port in ports]
        claims = [claim for each in basics for claim in each.claims]
        former = [last.guests[port_id] for port_id in stale if port_id in last.guests]
        freed = set(last.slots) if whole else {lease.claim for guest in former for lease in guest.leases}
        if any(claim in last.slots and claim not in freed for claim in claims):
            # A hash that another port has too.
            return self._replan(sorted({*stale, *snapshot.ports}), snapshot, context, whole=True)
        assigned = slots.assign(claims, context.held_slots, context.reserved_slots)
        parents = _trunk_parents(basics)
        fresh = self._place(basics, assigned, parents, context)
        for port in (port for port in ports if port.port_id not in fresh):
            skipped[port.port_id] = _skip(port, "no slot is free for one of its addresses")
            # Any other port's leaving may make room.
            self._context = None

        machines = list(last.trunks) if whole else [name for each in former if (name := identity.machine_of(each.port))]
        trunks = {machine: self._trunks(machine, each) for machine, each in parents.items()}
        self._trunks.end_round(machines)
        for memo in (self._subport, self._basics, self._guest):
            memo.end_round(stale)
        guests = patched(last.guests, stale, fresh)
        in_use = self._in_use.follow(guests)
        return GuestsPlan(
            guests=guests,
            skipped=patched(last.skipped, stale, skipped),
            slots=patched(last.slots, freed, assigned),
            attachments=self._attachments(None, in_use, snapshot.awaited, context.integration_bridge),
            trunks=patched(last.trunks, machines, trunks),
        )

    def _place(
        self, basics: list["_Basics"], assigned: Mapping[int, int], with_trunks: Container[str | None], context: Context
    ) -> dict[str, Guest]:
        """The guests of those ports that have a slot of their own for each address."""
        contested = _repeated([claim for each in basics for claim in each.claims])
        guests, ofport = {}, context.ofports.get
        for each in basics:
            numbers = tuple([assigned.get(claim, 0) for claim in each.claims])
            if all(numbers) and contested.isdisjoint(each.claims):
                port_id, attachment = each.port.port_id, each.attachment
                ofports = ofport(attachment.outer), ofport(attachment.inner), ofport(GATEWAY_PORT)
                guests[port_id] = self._guest(
                    port_id, each, numbers, ofports, each.machine in with_trunks, context.secret
                )
        return guests

    def _admit(
        self, port_ids: list[str], known: Mapping[str, Port | Skipped], subports_inherit: bool
    ) -> tuple[list[Port], dict[str, Skipped]]:
        ports, skipped = [], {}
        for port_id in filter(known.__contains__, port_ids):
            port = known[port_id]
            if isinstance(port, Skipped):
                skipped[port_id] = port
            elif port.parent_port_id is None or not subports_inherit:
                ports.append(port)
            elif isinstance(parent := known.get(port.parent_port_id), Port):
                whose = parent.project_id, parent.instance_id, parent.vouched
                ports.append(self._subport(port_id, port, *whose))
            else:
                # Served without an identity, it would get a 404, which guests take as final.
                skipped[port_id] = _skip(port, f"its parent {port.parent_port_id} is not served")
        return ports, skipped


def _ties_of(port: Port | Skipped | None) -> list[str]:
    """A subport may take its parent's identity, and all of a VM's ports are told of its trunks."""
    if isinstance(port, Port):
        return list(filter(None, [port.port_id, port.parent_port_id, identity.machine_of(port)]))
    return [port.port_id] if port else []


@dataclass(frozen=True, slots=True)
class _Basics:
    port: Port
    addresses: tuple[str, ...]
    claims: tuple[int, ...]
    attachment: Attachment
    machine: str | None


def _basics(port: Port, integration_bridge: str) -> _Basics:
    addresses, claims = zip(*slots.claims_of(port), strict=True)
    attachment = wiring.attachment_for(port.way_in, integration_bridge)
    return _Basics(port, addresses, claims, attachment, identity.machine_of(port))


def _trunk_parents(basics: list[_Basics]) -> dict[str, list[Port]]:
    """By machine."""
    parents = defaultdict(list)
    for each in basics:
        if each.port.trunk and each.machine:
            parents[each.machine].append(each.port)
    return parents


def _attachments(
    in_use: frozenset[Attachment], awaited: frozenset[MetadataPort], integration_bridge: str
) -> frozenset[Attachment]:
    return in_use.union(wiring.attachment_for(each, integration_bridge) for each in awaited)


def _with_identity_of(subport: Port, project_id: str, instance_id: str | None, vouched: bool) -> Port:
    if subport.project_id != project_id:
        return subport
    return replace(subport, instance_id=instance_id, vouched=vouched)


def _repeated(claims: list[int]) -> frozenset[int]:
    """Two addresses with one hash would share a slot, so neither gets it."""
    ordered = sorted(claims)
    return frozenset(claim for index, claim in enumerate(ordered[1:]) if claim == ordered[index])


def _skip(port: Port, reason: str) -> Skipped:
    bridge_port = port.way_in if isinstance(port.way_in, BridgePort) else None
    return Skipped(port.port_id, reason, port.instance_id, port.interface, bridge_port)


def _guest(
    basics: _Basics,
    numbers: tuple[int, ...],
    ofports: tuple[int | None, int | None, int | None],
    has_trunks: bool,
    secret: str,
) -> Guest:
    port = basics.port
    leases = tuple(map(Lease, basics.addresses, basics.claims, numbers))
    outer, inner, gateway = ofports
    flows: tuple[Flow, ...] = ()
    steered = steering.fence(port.way_in) if isinstance(port.way_in, BridgePort) else ()
    if outer and inner and gateway:
        flows = port_flows(port, leases, inner, gateway)
        if isinstance(port.way_in, BridgePort):
            steered = steering.port_steering(port, port.way_in, leases, outer)
    mtu = port.mtu or USUAL_MTU
    return Guest(
        port=port,
        leases=leases,
        attachment=basics.attachment,
        key=identity.guest_key(leases),
        map_entries=identity.map_entries(port, leases, has_trunks, secret),
        table_entry=identity.guest_entry(port, leases, basics.machine),
        routes={} if mtu == USUAL_MTU else {slot_prefix(each.slot, each.address): mtu for each in leases},
        flows=flows,
        steering=steered,
    )
