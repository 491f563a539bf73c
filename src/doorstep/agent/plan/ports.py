"""Plan each port: its slots, attachment, flows, and entries for HAProxy and the responder."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.plan import audiences, entries, listeners, policies, shares, wiring
from doorstep.agent.plan.flows import steering
from doorstep.agent.plan.flows.direct import link_of, port_flows
from doorstep.agent.plan.flows.indirect import indirect_flows
from doorstep.agent.plan.flows.syntax import SHARED, Flow
from doorstep.agent.plan.nics import Claim, Nic, claim_of, plan_nics
from doorstep.agent.plan.slots import Slot, SlotPool, owners_of
from doorstep.agent.snapshot import Port, Services, Skipped, Snapshot, TrunkParent, vm_key
from doorstep.common.contracts.devices import GATEWAY_PORT, Attachment, BridgePort
from doorstep.common.contracts.guards import PortPolicy
from doorstep.common.contracts.table import GuestEntry, TrunksDocument
from doorstep.common.model.addresses import USUAL_MTU, slot_prefix
from doorstep.common.model.cache import PortCache
from doorstep.common.model.channels import EVERYONE
from doorstep.common.model.switch import Switch
from doorstep.common.model.vm_policy import Layers

_UNVOUCHED = "it has no interface on this host, and the Southbound database that vouches for it is away"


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
    policy: PortPolicy


class PlannedPorts(Struct, frozen=True):
    ports: Mapping[str, PortPlan]
    skipped: Mapping[str, Skipped]
    slots: SlotPool
    # These are by VM.
    trunks: Mapping[str, TrunksDocument]
    access: listeners.Access


class _Needs(Struct, frozen=True):
    """A port needs these from the host before the rest of it can be planned."""

    port: Port
    owners: Mapping[str, int]
    attachment: Attachment
    vm: str | None
    claim: Claim
    as_parent: TrunkParent | None
    # The port has the policy and the boot window of this VM.
    guarded_as: str
    audience: tuple[str, audiences.Audience]


def plan_ports(
    snapshot: Snapshot, switch: Switch, services: Services, pool: SlotPool, cache: PortCache
) -> PlannedPorts:
    settings = services.settings
    ports, skipped = _admit(snapshot.ports, settings.subports_inherit)
    if snapshot.is_stale:
        skipped |= {port.port_id: port.skipped(_UNVOUCHED) for port in ports if port.rests_on_southbound}
        ports = [port for port in ports if not port.rests_on_southbound]
    bridge, secrets = switch.integration_bridge, settings.nova.secrets
    others = audiences.other_networks(ports).get
    needs = [
        cache.get(port.port_id, _needs, port, shares.holder_of(port, snapshot.ports), others(port.port_id, ()), bridge)
        for port in ports
    ]
    if refused := shares.over_their_share([(each.port, each.owners.values()) for each in needs], pool.assigned):
        skipped |= {port.port_id: port.skipped(shares.OVER_SHARE) for port in ports if port.port_id in refused}
        needs = [each for each in needs if each.port.port_id not in refused]
    # Two addresses with one hash would share a slot, so neither gets it.
    wanted = Counter(chain.from_iterable([each.owners.values() for each in needs]))
    pool = pool.given_to({owner for owner, count in wanted.items() if count == 1})

    parents = defaultdict(list)
    for parent in filter(None, [each.as_parent for each in needs] + [each.as_parent for each in skipped.values()]):
        parents[entries.vm_of_parent(parent)].append(parent)
    trunks = {vm: cache.get(vm, entries.trunks_document, each) for vm, each in parents.items()}

    ofport = {name: each.ofport for name, each in switch.own_interfaces.items() if each.is_open}.get
    host, boots = policies.host_policy(settings, snapshot.remembered.token_secret), snapshot.remembered.boots
    layers = policies.layers_by_vm([each.nic for each in snapshot.ports.values()])
    access = cache.get(SHARED, listeners.access, services.listeners, dict([each.audience for each in needs]))
    with_kms = {key for key, own in access.channels.items() if any(each.channel.announces == "kms" for each in own)}
    plans, nics = {}, plan_nics([each.claim for each in needs])
    for each in needs:
        port_id, numbers = each.port.port_id, tuple(map(pool.assigned.get, each.owners.values()))
        # The first two are for its link-local addresses and its first fixed one.
        if None in numbers[:2]:
            skipped[port_id] = each.port.skipped("no slot is free for one of its addresses")
        else:
            ofports = ofport(each.attachment.outer), ofport(each.attachment.inner), ofport(GATEWAY_PORT)
            guards = host, layers.get(each.guarded_as, ()), boots.get(each.guarded_as)
            has_additions = each.vm in trunks or EVERYONE in with_kms or each.audience[0] in with_kms
            plans[port_id] = cache.get(
                port_id, _plan_port, each, nics[port_id], numbers, ofports, has_additions, secrets, guards
            )
    return PlannedPorts(plans, skipped, pool, trunks, access)


def _admit(known: Mapping[str, Port | Skipped], subports_inherit: bool) -> tuple[list[Port], dict[str, Skipped]]:
    ports, skipped = [], {}
    for port_id, port in known.items():
        if isinstance(port, Skipped):
            skipped[port_id] = port
        elif port.parent_port_id is None or not subports_inherit:
            ports.append(port)
        elif (parent := _identity_giver(known.get(port.parent_port_id))) is None:
            # Served without an identity, it would get a 404, which guests take as final.
            skipped[port_id] = port.skipped(f"its parent {port.parent_port_id} is not served")
        elif port.project_id == parent.project_id:
            ports.append(replace(port, instance_id=parent.instance_id, vouched=parent.vouched))
        else:
            ports.append(port)
    return ports, skipped


def _identity_giver(parent: Port | Skipped | None) -> Port | TrunkParent | None:
    return parent.as_parent if isinstance(parent, Skipped) else parent


def _needs(port: Port, holder: str, others: tuple[audiences.Network, ...], integration_bridge: str) -> _Needs:
    port = replace(shares.with_share(port, holder), other_networks=audiences.digest(others))
    audience = (
        port.audience,
        audiences.Audience(
            port.project_id, ((port.network_id, port.api_channels), *others), port.layers.network_is_foreign
        ),
    )
    attachment = wiring.attachment_for(port.ingress, integration_bridge)
    guarded_as = vm_key(port.project_id, port.instance_id)
    return _Needs(
        port, owners_of(port), attachment, entries.vm_of(port), claim_of(port), port.as_parent, guarded_as, audience
    )


def _plan_port(
    needs: _Needs,
    nic: Nic,
    numbers: tuple[int | None, ...],
    ofports: tuple[int | None, ...],
    has_additions: bool,
    secrets: tuple[str, ...],
    guards: tuple[policies.HostPolicy, tuple[Layers, ...], int | None],
) -> PortPlan:
    port, (outer, inner, gateway) = needs.port, ofports
    wanted = zip(needs.owners.items(), numbers, strict=True)
    slots = tuple(Slot(address, owner, number) for (address, owner), number in wanted if number)
    if missing := numbers.count(None):
        omissions = *port.omissions, f"no slot is free for {missing} of its addresses"
        port = replace(port, addresses=tuple(slot.address for slot in slots[1:]), omissions=omissions)
    flows: tuple[Flow, ...] = ()
    steered = steering.fence(port.ingress) if isinstance(port.ingress, BridgePort) else ()
    if outer and inner and gateway:
        link = link_of(port, slots, inner, gateway)
        flows = port_flows(port, slots, inner, gateway) + indirect_flows(port, slots, nic, link)
        if isinstance(port.ingress, BridgePort):
            steered = steering.port_steering(port, port.ingress, slots, outer)
    mtu = port.mtu or USUAL_MTU
    host, policy = guards[0], policies.port_policy(port, *guards)
    entry = entries.guest_entry(port, slots, secrets, policy, policies.token_keys(port, host.token_secrets))
    route = entries.route_of(entry, has_additions, host.audit)
    return PortPlan(
        port=port,
        slots=slots,
        attachment=needs.attachment,
        key=entries.guest_key(slots),
        entry=entry,
        map_entries=entries.map_entries(port, slots, bool(nic.number), route, "".join(entry.signatures[:1])),
        routes={} if mtu == USUAL_MTU else {slot_prefix(each.number, each.address): mtu for each in slots},
        flows=flows,
        steering=steered,
        policy=policy,
    )
