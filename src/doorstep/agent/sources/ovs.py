"""The ovs driver's source: the facts that Neutron's agent or `doorstep port add` put on local ports."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from doorstep.common.changes import Follower, Memo, Ties, patched
from doorstep.common.contracts import records
from doorstep.common.contracts.records import PortFacts
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.ports import BridgePort, Port, Skipped, Snapshot, Trunk, addresses_of, checked_instance
from doorstep.common.model.switch import Interface, Switch


class OvsSource:
    def __init__(self) -> None:
        self._interfaces = Follower[Interface]()
        self._ties = Ties()
        self._facts = Memo(_facts)
        # The port that each interface gave.
        self._port_ids: dict[str, str] = {}
        self._snapshot = Snapshot()

    def snapshot(self, switch: Switch) -> Snapshot:
        """The same object until something changes."""
        gone, come = self._interfaces.changes(switch.interfaces)
        names = self._ties.retie({name: self._ties_of(come.get(name)) for name in gone | come})
        stale = [self._port_ids.pop(name) for name in names if name in self._port_ids]
        fresh = self._read([switch.interfaces[name] for name in names if name in switch.interfaces])
        self._facts.end_round(names)
        ports, channels = patched(self._snapshot.ports, stale, fresh), switch.external_ids.get(records.CHANNELS_KEY)
        if ports is not self._snapshot.ports or channels != self._snapshot.api_channels:
            self._snapshot = Snapshot(ports, channels)
        return self._snapshot

    def _facts_on(self, interface: Interface) -> PortFacts | str | None:
        record = interface.port_external_ids.get(records.FACTS_KEY)
        return None if record is None else self._facts(interface.name, record)

    def _ties_of(self, interface: Interface | None) -> list[Hashable]:
        """Every ID that its port may be listed under."""
        if interface is None:
            return []
        facts = self._facts_on(interface)
        return [interface.iface_id or interface.name, *([facts.port_id] if isinstance(facts, PortFacts) else ())]

    def _read(self, interfaces: list[Interface]) -> Mapping[str, Port | Skipped]:
        # On a trunk, only the tap on the trunk's own bridge names the VM.
        vm_ids = {each.iface_id: each.vm_id for each in interfaces if each.iface_id and each.vm_id}
        found = defaultdict(list)
        for interface in interfaces:
            if (facts := self._facts_on(interface)) is not None:
                port = _port(interface, facts, interface.vm_id or vm_ids.get(interface.iface_id or ""))
                self._port_ids[interface.name] = port.port_id
                found[port.port_id].append(port)
        return {port_id: _only(each) for port_id, each in found.items()}


def _facts(record: str) -> PortFacts | str:
    """Or why they cannot be read."""
    try:
        return records.decode_facts(record)
    except InputError as error:
        return str(error)


def _only(namesakes: list[Port | Skipped]) -> Port | Skipped:
    usable = [each for each in namesakes if isinstance(each, Port)]
    if len(usable) > 1:
        first, second = usable[:2]
        return Skipped(
            first.port_id, f"its facts are on both {first.interface} and {second.interface}", first.instance_id
        )
    return (usable or namesakes)[0]


def _port(interface: Interface, facts: PortFacts | str, vm_id: str | None) -> Port | Skipped:
    way_in = BridgePort(interface.bridge, interface.ofport) if interface.is_open and interface.ofport else None
    port_id, device_id = interface.iface_id or interface.name, None
    try:
        if isinstance(facts, str):
            raise InputError(facts)
        if interface.iface_id and interface.iface_id.lower() != facts.port_id.lower() and facts.origin != "local":
            raise InputError(f"its interface still carries the facts of port {facts.port_id}")
        port_id, device_id = facts.port_id, facts.device_id or None
        if not facts.admin_state_up:
            raise InputError("the port is administratively down")
        instance_id, vouched = _instance(facts, vm_id)
    except InputError as error:
        return Skipped(port_id, str(error), device_id, interface.name, way_in)
    if way_in is None:
        reason = f"Open vSwitch has not opened interface {interface.name}"
        return Skipped(port_id, reason, instance_id, interface.name, waiting=True)
    return Port(
        port_id=facts.port_id,
        project_id=facts.project_id,
        network_id=facts.network_id,
        mac=facts.mac,
        addresses=addresses_of(facts.cidrs),
        way_in=way_in,
        instance_id=instance_id,
        vouched=vouched,
        interface=interface.name,
        mtu=min(filter(None, (facts.mtu, interface.mtu)), default=None),
        next_hops=facts.unused_gateways,
        api_channels=facts.channels,
        trunk=Trunk(facts.trunk_id, facts.subports) if facts.trunk_id or facts.subports else None,
        parent_port_id=facts.parent_port_id,
    )


def _instance(facts: PortFacts, vm_id: str | None) -> tuple[str | None, bool]:
    if facts.parent_port_id:
        return None, False
    if facts.origin == "local":
        return text.identifier(facts.device_id, "instance ID"), True
    return checked_instance(facts.device_id, vm_id)
