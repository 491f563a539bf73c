"""Joins bindings, localports and local interfaces into ports. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

from doorstep.errors import InputError
from doorstep.memo import Memo
from doorstep.model import text
from doorstep.model.ports import MetadataPort, Port, Skipped, Trunk, addresses_of, checked_instance
from doorstep.model.records import MAX_SUBPORTS, SubportFacts
from doorstep.model.switch import Interface
from doorstep.sources.ovn.bindings import Binding, Localport

_WAITING = "waiting for the Southbound database"


@dataclass(frozen=True, slots=True)
class Knowledge:
    chassis: int | None
    # By iface-id.
    interfaces: Mapping[str, Interface]
    bindings: Mapping[str, Binding]
    localports: Collection[Localport]
    # Names whose row and subports have all arrived, if they exist.
    received: Container[str]
    # Datapaths whose localports have all arrived, if they exist.
    searched: Container[int]


class Joiner:
    def __init__(self) -> None:
        self._port = Memo(_port)
        self._subport = Memo(_subport_facts)
        self._served: Container[str] = ()

    def join(self, known: Knowledge, local: Mapping[str, list[Binding]]) -> dict[str, Port | Skipped]:
        """`local` is what `local_bindings` found."""
        localports = _by_datapath(known.localports)
        holders = {
            each.name: known.interfaces[each.name].name for each in known.localports if each.name in known.interfaces
        }
        rivals = _mac_rivals(
            binding for name, children in local.items() for binding in (known.bindings[name], *children)
        )
        ports = _without_binding(known, local, holders)

        def add(binding: Binding, interface: Interface | None, subports: tuple[SubportFacts, ...]) -> None:
            localport = localports.get(binding.datapath)
            holder = holders.get(localport.name) if localport else None
            rival = rivals.get(binding.name)
            ports[binding.name] = self._port(binding.name, binding, interface, localport, holder, rival, subports)

        for name, children in local.items():
            binding, interface = known.bindings[name], known.interfaces.get(name)
            settled = [child for child in children if child.datapath in known.searched]
            # A guest's first documents must have all its VLANs.
            complete = name in known.received and binding.datapath in known.searched
            if name not in self._served and not (complete and len(settled) == len(children)):
                ports[name] = Skipped(name, _WAITING, binding.device_id, _name(interface), waiting=True)
                continue
            listed = [child for child in settled if child.tag and text.is_token(child.name)][:MAX_SUBPORTS]
            subports = tuple([self._subport(each.name, each, localports.get(each.datapath)) for each in listed])
            add(binding, interface, subports)
            for child in listed:
                add(child, None, ())
        self._served = {name for name, port in ports.items() if isinstance(port, Port)}
        self._port.end_round()
        self._subport.end_round()
        return ports


def local_bindings(known: Knowledge) -> dict[str, list[Binding]]:
    """The names of this host's ports, each with its subports.

    `chassis` is emptied whenever ovn-controller restarts, so it only counts when it names another host.
    """
    local: dict[str, list[Binding]] = {}
    children = defaultdict(list)
    for name, binding in known.bindings.items():
        if binding.parent:
            children[binding.parent].append(binding)
        elif binding.external:
            if known.chassis is not None and binding.chassis == known.chassis:
                local[name] = children[name]
        elif name in known.interfaces and not _has_left(binding, known.chassis):
            local[name] = children[name]
    return local


def awaited_bindings(known: Knowledge) -> list[Binding]:
    """Neutron binds a port seconds before Nova plugs it, which is time to attach its network."""
    return [
        binding
        for name, binding in known.bindings.items()
        if name not in known.interfaces and known.chassis in binding.other_chassis and not binding.parent
    ]


def metadata_ports(known: Knowledge, bindings: Collection[Binding]) -> frozenset[MetadataPort]:
    """Those that no other interface holds."""
    localports = _by_datapath(known.localports) if bindings else {}
    found = filter(None, (localports.get(binding.datapath) for binding in bindings))
    return frozenset(MetadataPort(each.name, each.mac) for each in found if each.name not in known.interfaces)


def _by_datapath(localports: Iterable[Localport]) -> dict[int, Localport]:
    return {each.datapath: each for each in sorted(localports, key=lambda each: each.name, reverse=True)}


def _has_left(binding: Binding, chassis: int | None) -> bool:
    return chassis is not None and binding.chassis not in (None, chassis) and chassis not in binding.other_chassis


def _without_binding(known: Knowledge, local: Container[str], holders: Container[str]) -> dict[str, Port | Skipped]:
    ports: dict[str, Port | Skipped] = {}
    for name, interface in known.interfaces.items():
        if name in local or name in holders:
            continue
        if name not in known.received:
            reason = _WAITING
        elif name in known.bindings:
            reason = "the port is bound to another chassis, or is not a VM's"
        else:
            reason = "the Southbound database has no VM port with this iface-id"
        ports[name] = Skipped(name, reason, interface.vm_id, interface.name, waiting=True)
    return ports


def _mac_rivals(bindings: Iterable[Binding]) -> dict[str, str]:
    """A port's own MAC is how its packets are known, so no other local port of its network may use it."""
    owners: dict[tuple[int, str], str] = {}
    borrowed = []
    rivals = {}
    for binding in bindings:
        if binding.mac and (owner := owners.setdefault((binding.datapath, binding.mac), binding.name)) != binding.name:
            rivals[binding.name], rivals[owner] = owner, binding.name
        if len(binding.claimed_macs) > 1 or not binding.mac:
            borrowed.append(binding)
    for binding in borrowed:
        for mac in binding.claimed_macs:
            if (owner := owners.get((binding.datapath, mac), binding.name)) != binding.name:
                rivals[binding.name], rivals[owner] = owner, binding.name
    return rivals


def _name(interface: Interface | None) -> str | None:
    return interface.name if interface else None


def _network_id(binding: Binding, localport: Localport | None) -> str:
    """The row's own word, or else that of the metadata port on its datapath."""
    named = localport.device_id.removeprefix("ovnmeta-") if localport else ""
    return binding.network_id or (named.lower() if text.is_uuid(named) else "")


def _subport_facts(binding: Binding, localport: Localport | None) -> SubportFacts:
    return SubportFacts(
        port_id=binding.name,
        vlan=binding.tag or 0,
        mac=binding.mac or None,
        network_id=_network_id(binding, localport) or None,
        cidrs=None if binding.problem else binding.cidrs,
        mtu=(localport.mtu if localport else None) or binding.mtu,
    )


def _port(
    binding: Binding,
    interface: Interface | None,
    localport: Localport | None,
    holder: str | None,
    rival: str | None,
    subports: tuple[SubportFacts, ...],
) -> Port | Skipped:
    try:
        if binding.problem:
            raise InputError(binding.problem)
        if rival:
            raise InputError(f"it shares a MAC with local port {text.shown(rival)} on the same network")
        vm_id = interface.vm_id if interface else None
        instance_id, vouched = (None, False) if binding.parent else checked_instance(binding.device_id, vm_id)
        if localport is None:
            raise InputError("its network has no metadata port; set [ovn] ovn_metadata_enabled in Neutron")
        network_id = text.token(_network_id(binding, localport), "network ID")
    except InputError as error:
        return Skipped(binding.name, str(error), binding.device_id or None, _name(interface))
    return Port(
        port_id=binding.port_id,
        project_id=binding.project_id,
        network_id=network_id,
        mac=binding.mac,
        addresses=addresses_of(binding.cidrs),
        way_in=MetadataPort(localport.name, localport.mac, holder),
        instance_id=instance_id,
        vouched=vouched,
        interface=_name(interface),
        mtu=min(filter(None, (localport.mtu, binding.mtu, interface.mtu if interface else None)), default=None),
        next_hops=localport.next_hops(binding.cidrs),
        api_channels=localport.open_channels,
        trunk=Trunk(binding.trunk_id, subports) if subports or binding.trunk_id else None,
        parent_port_id=binding.parent,
    )
