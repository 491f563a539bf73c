"""Joins bindings, localports and local interfaces into ports. No I/O."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from doorstep.agent.sources.ovn.bindings import Binding, Localport
from doorstep.common.changes import Memo, Ties, changed_keys, patched
from doorstep.common.contracts.records import MAX_SUBPORTS, SubportFacts
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.ports import MetadataPort, Port, Skipped, Trunk, addresses_of, checked_instance
from doorstep.common.model.switch import Interface

_WAITING = "waiting for the Southbound database"


@dataclass(frozen=True, slots=True)
class Knowledge:
    chassis: int | None = None
    # By iface-id.
    interfaces: Mapping[str, Interface] = field(default_factory=dict)
    bindings: Mapping[str, Binding] = field(default_factory=dict)
    localports: Mapping[str, Localport] = field(default_factory=dict)
    # Names whose row and subports have all arrived, if they exist.
    received: Mapping[str, object] = field(default_factory=dict)
    # Datapaths whose localports have all arrived, if they exist.
    searched: Mapping[int, object] = field(default_factory=dict)
    # Every row arrives, so the two above say nothing.
    has_all: bool = False


class Joiner:
    """Works out again only the ports that a change can reach."""

    def __init__(self) -> None:
        self.ports: Mapping[str, Port | Skipped] = {}
        # For each port that is on this host or bound to it: its datapath, and those of its subports.
        self.datapaths: Mapping[str, frozenset[int]] = {}
        self._awaited: Mapping[str, int] = {}
        self._known = Knowledge()
        self._by_datapath: dict[int, Localport] = {}
        self._ties = Ties()
        self._port = Memo(_port)
        self._subport = Memo(_subport_facts)

    def follow(self, known: Knowledge) -> None:
        if known.localports is not self._known.localports:
            self._by_datapath = {each.datapath: each for _, each in sorted(known.localports.items(), reverse=True)}
        changed, self._known = _changed_names(self._known, known), known
        if not changed:
            return
        names = self._ties.retie({name: _ties_of(known.bindings.get(name)) for name in changed})
        bindings = [known.bindings[name] for name in names if name in known.bindings]
        local = _local_bindings(known, bindings)
        awaited = {each.name: each.datapath for each in bindings if _is_awaited(known, each)}
        datapaths = {name: frozenset([datapath]) for name, datapath in awaited.items()}
        for name, children in local.items():
            datapaths[name] = frozenset([each.datapath for each in (known.bindings[name], *children)])
        self.ports = patched(self.ports, names, _without_binding(known, names, local) | self._join(known, local))
        self.datapaths = patched(self.datapaths, names, datapaths)
        self._awaited = patched(self._awaited, names, awaited)
        self._port.end_round(names)
        self._subport.end_round(names)

    def awaited(self) -> frozenset[MetadataPort]:
        found = filter(None, map(self._by_datapath.get, self._awaited.values()))
        return frozenset(MetadataPort(each.name, each.mac) for each in found if each.name not in self._known.interfaces)

    def _join(self, known: Knowledge, local: Mapping[str, list[Binding]]) -> dict[str, Port | Skipped]:
        localports = self._by_datapath
        rivals = _mac_rivals(
            binding for name, children in local.items() for binding in (known.bindings[name], *children)
        )
        ports: dict[str, Port | Skipped] = {}

        def add(binding: Binding, interface: Interface | None, subports: tuple[SubportFacts, ...]) -> None:
            localport = localports.get(binding.datapath)
            holder = _name(known.interfaces.get(localport.name)) if localport else None
            rival = rivals.get(binding.name)
            ports[binding.name] = self._port(binding.name, binding, interface, localport, holder, rival, subports)

        for name, children in local.items():
            binding, interface = known.bindings[name], known.interfaces.get(name)
            settled = [child for child in children if known.has_all or child.datapath in known.searched]
            # A guest's first documents must have all its VLANs.
            complete = name in known.received and binding.datapath in known.searched and len(settled) == len(children)
            if not (complete or known.has_all or isinstance(self.ports.get(name), Port)):
                ports[name] = Skipped(name, _WAITING, binding.device_id, _name(interface), waiting=True)
                continue
            listed = [child for child in settled if child.tag and text.is_token(child.name)][:MAX_SUBPORTS]
            subports = tuple([self._subport(each.name, each, localports.get(each.datapath)) for each in listed])
            add(binding, interface, subports)
            for child in listed:
                add(child, None, ())
        return ports


def _changed_names(before: Knowledge, after: Knowledge) -> set[str]:
    names = changed_keys(before.bindings, after.bindings) | changed_keys(before.interfaces, after.interfaces)
    names |= changed_keys(before.localports, after.localports)
    datapaths = {
        each.localports[name].datapath for each in (before, after) for name in names if name in each.localports
    }
    names |= changed_keys(before.received, after.received)
    if before.chassis != after.chassis:
        names.update(after.bindings)
    elif datapaths := datapaths | changed_keys(before.searched, after.searched):
        names.update(name for name, binding in after.bindings.items() if binding.datapath in datapaths)
    return names


def _ties_of(binding: Binding | None) -> list[Hashable]:
    """A trunk's ports depend on each other, and so do those that claim one MAC."""
    if binding is None:
        return []
    macs = filter(None, {binding.mac, *binding.claimed_macs})
    return [binding.parent or binding.name, *((binding.datapath, mac) for mac in macs)]


def _local_bindings(known: Knowledge, bindings: Iterable[Binding]) -> dict[str, list[Binding]]:
    """The names of this host's ports, each with its subports.

    `chassis` is emptied whenever ovn-controller restarts, so it only counts when it names another host.
    """
    local: dict[str, list[Binding]] = {}
    children = defaultdict(list)
    for binding in bindings:
        name = binding.name
        if binding.parent:
            children[binding.parent].append(binding)
        elif binding.external:
            if known.chassis is not None and binding.chassis == known.chassis:
                local[name] = children[name]
        elif name in known.interfaces and not _has_left(binding, known.chassis):
            local[name] = children[name]
    return local


def _is_awaited(known: Knowledge, binding: Binding) -> bool:
    """Neutron binds a port seconds before Nova plugs it, which is time to attach its network."""
    return known.chassis in binding.other_chassis and not binding.parent and binding.name not in known.interfaces


def _has_left(binding: Binding, chassis: int | None) -> bool:
    return chassis is not None and binding.chassis not in (None, chassis) and chassis not in binding.other_chassis


def _without_binding(known: Knowledge, names: Iterable[str], local: Container[str]) -> dict[str, Port | Skipped]:
    ports: dict[str, Port | Skipped] = {}
    for name in names:
        interface = known.interfaces.get(name)
        if interface is None or name in local or name in known.localports:
            continue
        if not (known.has_all or name in known.received):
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
