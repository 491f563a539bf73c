"""Plans each port: its slots, attachment, flows, and entries for HAProxy and the responder."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.cache import PortCache
from doorstep.agent.plan import entries, steering, wiring
from doorstep.agent.plan.flows import Flow, port_flows
from doorstep.agent.plan.slots import Slot, SlotPool, owners_of
from doorstep.agent.snapshot import Port, Skipped, Snapshot
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.devices import GATEWAY_PORT, Attachment, BridgePort
from doorstep.common.contracts.table import GuestEntry, TrunksDocument
from doorstep.common.model.addresses import USUAL_MTU, slot_prefix
from doorstep.common.model.switch import Switch


class PortPlan(Struct, frozen=True):
    port: Port
    slots: tuple[Slot, ...]
    attachment: Attachment
    # The responder's table has `entry` under this key.
    key: str
    entry: GuestEntry
    map_entries: Mapping[str, str]
    # A slot whose guest has an unusual MTU maps to that MTU.
    routes: Mapping[str, int]
    # A port has no flows until the switch has numbered its attachment and the gateway.
    flows: tuple[Flow, ...]
    steering: tuple[Flow, ...]


class PlannedPorts(Struct, frozen=True):
    ports: Mapping[str, PortPlan]
    skipped: Mapping[str, Skipped]
    slots: SlotPool
    # These are by VM.
    trunks: Mapping[str, TrunksDocument]


class _Needs(Struct, frozen=True):
    """A port needs these from the host before the rest of it can be planned."""

    port: Port
    owners: Mapping[str, int]
    attachment: Attachment
    vm: str | None


def plan_ports(
    snapshot: Snapshot, switch: Switch, settings: Settings, pool: SlotPool, cache: PortCache
) -> PlannedPorts:
    ports, skipped = _admit(snapshot.ports, settings.subports_inherit)
    bridge, secret = switch.integration_bridge, settings.nova.secret
    needs = [cache.get(port.port_id, _needs, port, bridge) for port in ports]
    # Two addresses with one hash would share a slot, so neither gets it.
    wanted = Counter(chain.from_iterable([each.owners.values() for each in needs]))
    pool = pool.given_to({owner for owner, count in wanted.items() if count == 1})

    parents = defaultdict(list)
    for each in needs:
        if each.port.trunk and each.vm:
            parents[each.vm].append(each.port)
    trunks = {vm: cache.get(vm, entries.trunks_document, each) for vm, each in parents.items()}

    ofport = {name: each.ofport for name, each in switch.own_interfaces.items() if each.is_open}.get
    plans = {}
    for each in needs:
        port_id, numbers = each.port.port_id, tuple(map(pool.assigned.get, each.owners.values()))
        if None in numbers:
            skipped[port_id] = each.port.skipped("no slot is free for one of its addresses")
        else:
            ofports = ofport(each.attachment.outer), ofport(each.attachment.inner), ofport(GATEWAY_PORT)
            plans[port_id] = cache.get(port_id, _plan_port, each, numbers, ofports, each.vm in trunks, secret)
    return PlannedPorts(plans, skipped, pool, trunks)


def _admit(known: Mapping[str, Port | Skipped], subports_inherit: bool) -> tuple[list[Port], dict[str, Skipped]]:
    ports, skipped = [], {}
    for port_id, port in known.items():
        if isinstance(port, Skipped):
            skipped[port_id] = port
        elif port.parent_port_id is None or not subports_inherit:
            ports.append(port)
        elif not isinstance(parent := known.get(port.parent_port_id), Port):
            # Served without an identity, it would get a 404, which guests take as final.
            skipped[port_id] = port.skipped(f"its parent {port.parent_port_id} is not served")
        elif port.project_id == parent.project_id:
            ports.append(replace(port, instance_id=parent.instance_id, vouched=parent.vouched))
        else:
            ports.append(port)
    return ports, skipped


def _needs(port: Port, integration_bridge: str) -> _Needs:
    return _Needs(port, owners_of(port), wiring.attachment_for(port.ingress, integration_bridge), entries.vm_of(port))


def _plan_port(
    needs: _Needs, numbers: tuple[int | None, ...], ofports: tuple[int | None, ...], has_trunks: bool, secret: str
) -> PortPlan:
    port, (outer, inner, gateway) = needs.port, ofports
    slots = tuple(map(Slot, needs.owners, needs.owners.values(), filter(None, numbers)))
    flows: tuple[Flow, ...] = ()
    steered = steering.fence(port.ingress) if isinstance(port.ingress, BridgePort) else ()
    if outer and inner and gateway:
        flows = port_flows(port, slots, inner, gateway)
        if isinstance(port.ingress, BridgePort):
            steered = steering.port_steering(port, port.ingress, slots, outer)
    mtu = port.mtu or USUAL_MTU
    return PortPlan(
        port=port,
        slots=slots,
        attachment=needs.attachment,
        key=entries.guest_key(slots),
        entry=entries.guest_entry(port, slots),
        map_entries=entries.map_entries(port, slots, has_trunks, secret),
        routes={} if mtu == USUAL_MTU else {slot_prefix(each.number, each.address): mtu for each in slots},
        flows=flows,
        steering=steered,
    )
