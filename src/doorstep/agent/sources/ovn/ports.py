"""Join bindings, localports and local interfaces into ports, without I/O."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.snapshot import Port, Skipped, Trunk, TrunkParent, VmNic, addresses_of, checked_instance
from doorstep.agent.sources.ovn.bindings import Binding, Localport
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.contracts.records import MAX_SUBPORTS, SubportFacts
from doorstep.common.contracts.troubles import Code
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Interface
from doorstep.common.model.vm_policy import Layers

_WAITING = "waiting for the Southbound database"
_UNKNOWN = Code.BINDING_MISSING


class Knowledge(Struct, frozen=True):
    chassis: int | None
    # These are by iface-id.
    interfaces: Mapping[str, Interface]
    bindings: Sequence[Binding]
    localports: Sequence[Localport]
    # These ports are served already, so they need not wait for a new subport's rows.
    served: Container[str] = ()
    # The rows of these ports and their subports, and the localports of these datapaths, have all arrived
    # if they exist. With monitor_all every row arrives, and both are None.
    received: Container[str] | None = None
    searched: Container[int] | None = None

    def has_rows_of(self, name: str) -> bool:
        return self.received is None or name in self.received

    def has_localports_of(self, binding: Binding) -> bool:
        return self.searched is None or binding.datapath in self.searched


class Joined(Struct, frozen=True):
    ports: Mapping[str, Port | Skipped]
    awaited: frozenset[MetadataPort]
    # These ports are on this host or bound to it, and they or their subports are on these datapaths.
    names: frozenset[str]
    datapaths: frozenset[int]
    # Live migrations are taking these ports away, and bringing others from these chassis.
    leaving: frozenset[str]
    sources: frozenset[int]


def may_be_local(binding: Binding, chassis: int | None, interfaces: Container[str]) -> bool:
    return (binding.parent or binding.name) in interfaces or binding.external or chassis in binding.other_chassis


def join(known: Knowledge, cache: PortCache) -> Joined:
    localports = {each.datapath: each for each in sorted(known.localports, key=lambda each: each.name, reverse=True)}
    local = [each for each in known.bindings if not each.parent and _is_local(known, each)]
    local = [each if each.mac else _with_attached_mac(each, known.interfaces.get(each.name)) for each in local]
    children = defaultdict(list)
    for binding in known.bindings:
        if binding.parent:
            children[binding.parent].append(binding)
    everyone = [*local, *(child for binding in local for child in children.get(binding.name, ()))]
    rivals = _mac_rivals(everyone, known.interfaces)
    ports: dict[str, Port | Skipped] = {}

    def add(binding: Binding, interface: Interface | None, subports: tuple[SubportFacts, ...]) -> None:
        localport, name = localports.get(binding.datapath), binding.name
        holder = _holder(known, localport) if localport else None
        rival, arriving = rivals.get(name), known.chassis in binding.destinations
        ports[name] = cache.get(name, _port, binding, interface, localport, holder, rival, subports, arriving)

    for binding in local:
        name, interface, own = binding.name, known.interfaces.get(binding.name), children.get(binding.name, [])
        # A guest's first documents must have all its VLANs.
        if name in known.served or (known.has_rows_of(name) and all(map(known.has_localports_of, (binding, *own)))):
            listed = _listed(known, own) if own else []
            facts = [cache.get(each.name, _subport_facts, each, localports.get(each.datapath)) for each in listed]
            add(binding, interface, tuple(facts))
            for child in listed:
                add(child, None, ())
        else:
            ports[name] = Skipped(name, _WAITING, binding.device_id, _name(interface), waiting=True, fault=_UNKNOWN)
    cache.end_pass()
    if unbound := known.interfaces.keys() - ports.keys() - {each.name for each in known.localports}:
        elsewhere = unbound.intersection([each.name for each in known.bindings])
        ports |= {name: _without_binding(known, name, name in elsewhere) for name in unbound}

    awaited = [each for each in known.bindings if _is_awaited(known, each)]
    served = {each.datapath for each in everyone if isinstance(ports.get(each.name), Port)} if awaited else ()
    unattached = filter(None, (localports.get(each.datapath) for each in awaited if each.datapath not in served))
    moving = [each for each in (*local, *awaited) if each.destinations]
    coming = [each for each in moving if known.chassis in each.destinations]
    return Joined(
        leaving=frozenset(each.name for each in moving if known.chassis not in each.destinations),
        sources=frozenset(chassis for each in coming for chassis in each.other_chassis - each.destinations),
        ports=ports,
        awaited=frozenset(MetadataPort(each.name, each.mac) for each in unattached if not _holder(known, each)),
        names=frozenset([each.name for each in (*local, *awaited)]),
        datapaths=frozenset([each.datapath for each in (*everyone, *awaited)]),
    )


def _is_local(known: Knowledge, binding: Binding) -> bool:
    """`chassis` is emptied whenever ovn-controller restarts, so a VM's port has left only if it names another."""
    if binding.external:
        return known.chassis is not None and binding.chassis == known.chassis
    return binding.name in known.interfaces and (
        known.chassis is None or binding.chassis in (None, known.chassis) or known.chassis in binding.other_chassis
    )


def _is_awaited(known: Knowledge, binding: Binding) -> bool:
    """Neutron binds a port seconds before Nova plugs it, which is time to attach its network."""
    return binding.name not in known.interfaces and known.chassis in binding.other_chassis and not binding.parent


def _listed(known: Knowledge, subports: Iterable[Binding]) -> list[Binding]:
    usable = (each for each in subports if each.tag and text.is_token(each.name) and known.has_localports_of(each))
    return sorted(usable, key=lambda each: each.name)[:MAX_SUBPORTS]


def _without_binding(known: Knowledge, name: str, has_row: bool) -> Skipped:
    if not known.has_rows_of(name):
        reason = _WAITING
    elif has_row:
        reason = "the port is bound to another chassis, or is not a VM's"
    else:
        reason = "the Southbound database has no VM port with this iface-id"
    interface = known.interfaces[name]
    return Skipped(name, reason, interface.vm_id, interface.name, waiting=True, fault=None if has_row else _UNKNOWN)


def _attached_mac(interface: Interface | None) -> str | None:
    try:
        return text.mac(interface.attached_mac if interface else None)
    except InputError:
        return None


def _with_attached_mac(binding: Binding, interface: Interface | None) -> Binding:
    """Where a row has several MACs and no fixed address, the hypervisor knows which is the port's own."""
    attached = _attached_mac(interface)
    return replace(binding, mac=attached) if attached in binding.claimed_macs else binding


def _mac_rivals(bindings: Sequence[Binding], interfaces: Mapping[str, Interface]) -> dict[str, str]:
    """Return, for each port whose replies OVN might deliver to another VM, that VM's port.

    A port that only borrows a MAC has no rival, since its own replies reach nobody else.
    """

    def vm_of(binding: Binding) -> str:
        name = binding.parent or binding.name
        vm_id = interfaces[name].vm_id if name in interfaces else None
        return f"vm {vm_id.lower()}" if vm_id else f"port {name}"

    macs = [mac for binding in bindings for mac in binding.claimed_macs]
    claimants = defaultdict(list)
    for binding in bindings if len(set(macs)) < len(macs) else ():
        for mac in binding.claimed_macs:
            claimants[binding.datapath, mac].append(binding)
    rivals = {}
    for (_, mac), sharing in claimants.items():
        if len(sharing) > 1:
            ordered = sorted(sharing, key=lambda each: each.name)
            vms = {vm_of(each): each.name for each in ordered}
            owners = [each for each in ordered if each.mac == mac]
            for owner in owners:
                if rival := next((name for vm, name in vms.items() if vm != vm_of(owner)), None):
                    rivals[owner.name] = rival
                elif owner is not owners[0]:
                    # One MAC can have the flows of only one port.
                    rivals[owner.name] = owners[0].name
    return rivals


def _holder(known: Knowledge, localport: Localport) -> str | None:
    """After a reboot, a disabled stock agent's row is left with no device, and holds nothing."""
    interface = known.interfaces.get(localport.name)
    return interface.name if interface and interface.ofport != -1 else None


def _name(interface: Interface | None) -> str | None:
    return interface.name if interface else None


def _network_id(binding: Binding, localport: Localport | None) -> str:
    """Return the network that the row names, or else the one that the metadata port on its datapath does."""
    named = localport.device_id.removeprefix("ovnmeta-") if localport else ""
    return binding.network_id or (named.lower() if text.is_uuid(named) else "")


def _subport_facts(binding: Binding, localport: Localport | None) -> SubportFacts:
    return SubportFacts(
        port_id=binding.name,
        vlan=binding.tag or 0,
        mac=binding.mac or None,
        network_id=_network_id(binding, localport) or None,
        cidrs=binding.cidrs,
        mtu=(localport.mtu if localport else None) or binding.mtu,
    )


def _port(
    binding: Binding,
    interface: Interface | None,
    localport: Localport | None,
    holder: str | None,
    rival: str | None,
    subports: tuple[SubportFacts, ...],
    arriving: bool,
) -> Port | Skipped:
    trunk = Trunk(binding.trunk_id, subports) if subports or binding.trunk_id else None
    parent, fault, nic = None, None, None
    is_foreign = localport is not None and localport.project_id != binding.project_id
    layers = Layers(binding.port_id, localport.policy if localport else (), binding.policy, is_foreign)
    try:
        if binding.problem:
            raise InputError(binding.problem)
        vm_id = interface.vm_id if interface else None
        instance_id, vouched = (None, False) if binding.parent else checked_instance(binding.device_id, vm_id)
        nic = VmNic(binding.project_id, instance_id, layers, _name(interface), arriving) if instance_id else None
        if trunk and instance_id and vouched:
            mac = binding.mac or _attached_mac(interface)
            parent = TrunkParent(binding.port_id, instance_id, binding.project_id, vouched, mac, trunk)
        if not binding.claimed_macs:
            raise InputError("its only address is 'unknown', so OVN would send its replies to other ports too")
        if not binding.mac:
            raise InputError("it has several MACs, and none is plainly its own")
        text.mac(binding.mac)
        if rival:
            raise InputError(f"it shares a MAC with local port {text.shown(rival)}, which might get its replies")
        if localport is None:
            fault = Code.METADATA_PORT_MISSING
            raise InputError("its network has no metadata port; set [ovn] ovn_metadata_enabled in Neutron")
        network_id = text.token(_network_id(binding, localport), "network ID")
    except InputError as error:
        device_id = binding.device_id or None
        return Skipped(binding.name, str(error), device_id, _name(interface), as_parent=parent, fault=fault, nic=nic)
    return Port(
        port_id=binding.port_id,
        project_id=binding.project_id,
        network_id=network_id,
        mac=binding.mac,
        addresses=addresses_of(binding.cidrs),
        ingress=MetadataPort(localport.name, localport.mac, holder),
        instance_id=instance_id,
        vouched=vouched,
        interface=_name(interface),
        mtu=min(filter(None, (localport.mtu, binding.mtu, interface.mtu if interface else None)), default=None),
        next_hops=localport.next_hops(binding.cidrs),
        api_channels=localport.open_channels,
        trunk=trunk,
        parent_port_id=binding.parent,
        omissions=binding.omissions + localport.omissions,
        layers=layers,
        nic=nic,
    )
