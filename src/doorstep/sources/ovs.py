"""The ovs driver's source: the facts that Neutron's agent or `doorstep port add` put on local ports."""

from doorstep.changes import Memo
from doorstep.errors import InputError
from doorstep.model import records, text
from doorstep.model.ports import BridgePort, Port, Skipped, Snapshot, Trunk, addresses_of, checked_instance
from doorstep.model.switch import Interface, Switch


class OvsSource:
    def __init__(self) -> None:
        self._port = Memo(_port)
        self._last: tuple[Switch, Snapshot] | None = None

    def snapshot(self, switch: Switch) -> Snapshot:
        """The same object for the same switch."""
        if self._last is None or self._last[0] is not switch:
            self._last = switch, self._read(switch)
        return self._last[1]

    def _read(self, switch: Switch) -> Snapshot:
        # On a trunk, only the tap on the trunk's own bridge names the VM.
        vm_ids = {each.iface_id: each.vm_id for each in switch.interfaces.values() if each.vm_id}
        ports: dict[str, Port | Skipped] = {}
        for interface in switch.interfaces.values():
            if records.FACTS_KEY not in interface.port_external_ids:
                continue
            vm_id = interface.vm_id or (vm_ids.get(interface.iface_id) if interface.iface_id else None)
            port = self._port(interface.name, interface, vm_id)
            rival = ports.get(port.port_id)
            if isinstance(port, Port) and isinstance(rival, Port):
                twice = f"its facts are on both {' and '.join(sorted([str(rival.interface), interface.name]))}"
                ports[port.port_id] = Skipped(port.port_id, twice, port.instance_id)
            elif rival is None or isinstance(port, Port):
                ports[port.port_id] = port
        self._port.end_round()
        return Snapshot(ports, switch.external_ids.get(records.CHANNELS_KEY))


def _port(interface: Interface, vm_id: str | None) -> Port | Skipped:
    way_in = BridgePort(interface.bridge, interface.ofport) if interface.is_open and interface.ofport else None
    port_id, device_id = interface.iface_id or interface.name, None
    try:
        facts = records.decode_facts(interface.port_external_ids[records.FACTS_KEY])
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


def _instance(facts: records.PortFacts, vm_id: str | None) -> tuple[str | None, bool]:
    if facts.parent_port_id:
        return None, False
    if facts.origin == "local":
        return text.identifier(facts.device_id, "instance ID"), True
    return checked_instance(facts.device_id, vm_id)
