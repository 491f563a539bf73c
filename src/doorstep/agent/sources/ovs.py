"""The ovs driver's source reads the facts that Neutron's agent or `doorstep port add` put on local ports."""

from collections import defaultdict
from collections.abc import Hashable, Set
from typing import Any

from doorstep.agent.snapshot import (
    Port,
    Skipped,
    Snapshot,
    Trunk,
    TrunkParent,
    VmNic,
    addresses_of,
    checked_instance,
    identities_of,
)
from doorstep.common.contracts import records
from doorstep.common.contracts.devices import BridgePort
from doorstep.common.contracts.records import PortFacts
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.cache import PortCache
from doorstep.common.model.switch import Interface, Switch
from doorstep.common.model.vm_policy import Layers

# A large trunk could have the same fault thousands of times.
_MOST_OMISSIONS = 8
_NO_POLICY = "Neutron's doorstep service plugin has not yet told this host the port's metadata policy"


class OvsSource:
    """It reads only the local switch, so it has no connection of its own to wait for or to lose."""

    driver = "ovs"

    def __init__(self) -> None:
        self._cache = PortCache()
        self._switch: Switch | None = None
        self._snapshot = Snapshot()
        self._identities: Set[Hashable] = frozenset()

    def snapshot(self, switch: Switch) -> Snapshot:
        if switch is not self._switch:
            self._switch, self._snapshot = switch, read_snapshot(switch, self._cache)
            self._identities = identities_of(self._snapshot.ports.values())
        return self._snapshot

    def identities(self) -> Set[Hashable]:
        """The flows name each guest's interface, so here no successor can come without a new plug."""
        return self._identities

    def wait(self, poller: Any) -> None:
        pass

    def troubles(self) -> list[Trouble]:
        return []


def read_snapshot(switch: Switch, cache: PortCache) -> Snapshot:
    interfaces = switch.interfaces.values()
    # On a trunk, only the tap on the trunk's own bridge names the VM.
    taps = {each.iface_id: each for each in interfaces if each.iface_id and each.vm_id}
    found, carried = defaultdict(list), {}
    for interface in interfaces:
        if interface.facts is not None:
            tap = interface if interface.vm_id else taps.get(interface.iface_id or "", interface)
            port = cache.get(interface.name, _port, interface, tap)
            found[port.port_id].append(port)
            if port.nic and port.nic.arriving and (made := records.decode_facts(interface.facts).created_at):
                carried[port.port_id] = made
    cache.end_pass()
    ports = {port_id: each[0] if len(each) == 1 else _choose(each) for port_id, each in found.items()}
    return Snapshot(ports, switch.external_ids.get(records.CHANNELS_KEY), carried=carried)


def _choose(namesakes: list[Port | Skipped]) -> Port | Skipped:
    """Of several interfaces with one port's facts, serve one only if the others are dead."""
    namesakes = sorted(namesakes, key=lambda each: each.interface or "")
    usable = [each for each in namesakes if isinstance(each, Port)]
    if len(usable) > 1:
        first, second = usable[:2]
        reason = f"its facts are on both {first.interface} and {second.interface}"
        return Skipped(first.port_id, reason, first.instance_id, nic=first.nic)
    return (usable or namesakes)[0]


def _port(interface: Interface, tap: Interface) -> Port | Skipped:
    ingress = BridgePort(interface.bridge, interface.ofport) if interface.is_open and interface.ofport else None
    port_id, device_id, parent, nic = interface.iface_id or interface.name, None, None, None
    omissions: list[str] = []
    try:
        facts = records.decode_facts(interface.facts or "", omissions)
        if interface.iface_id and interface.iface_id.lower() != facts.port_id.lower() and facts.origin != "local":
            raise InputError(f"its interface still carries the facts of port {facts.port_id}")
        port_id, device_id = facts.port_id, facts.device_id or None
        instance_id, vouched = _instance(facts, tap.vm_id)
        layers = Layers(port_id, facts.network_policy, facts.policy, facts.network_is_foreign)
        nic = VmNic(facts.project_id, instance_id, layers, tap.name, facts.arriving) if instance_id else None
        trunk = Trunk(facts.trunk_id, facts.subports) if facts.trunk_id or facts.subports else None
        if trunk and instance_id and vouched:
            parent = TrunkParent(port_id, instance_id, facts.project_id, vouched, facts.mac, trunk)
        if not facts.admin_state_up:
            raise InputError("the port is administratively down")
    except InputError as error:
        return Skipped(port_id, str(error), device_id, interface.name, ingress, as_parent=parent, nic=nic)
    if ingress is None:
        reason = f"Open vSwitch has not opened interface {interface.name}"
        return Skipped(port_id, reason, instance_id, interface.name, waiting=True, as_parent=parent, nic=nic)
    if facts.awaits_policy:
        return Skipped(port_id, _NO_POLICY, instance_id, interface.name, ingress, True, parent, Code.FACTS_MISSING, nic)
    return Port(
        port_id=facts.port_id,
        project_id=facts.project_id,
        network_id=facts.network_id,
        mac=facts.mac,
        addresses=addresses_of(facts.cidrs),
        ingress=ingress,
        instance_id=instance_id,
        vouched=vouched,
        interface=interface.name,
        mtu=min(filter(None, (facts.mtu, interface.mtu)), default=None),
        next_hops=facts.unused_gateways,
        api_channels=facts.channels,
        trunk=trunk,
        parent_port_id=facts.parent_port_id,
        omissions=tuple(omissions[:_MOST_OMISSIONS]),
        layers=layers,
        nic=nic,
    )


def _instance(facts: PortFacts, vm_id: str | None) -> tuple[str | None, bool]:
    if facts.parent_port_id:
        return None, False
    if facts.origin == "local":
        return text.identifier(facts.device_id, "instance ID"), True
    return checked_instance(facts.device_id, vm_id)
