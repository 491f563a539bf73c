"""Follow a guest's packet through Open vSwitch to the gateway, and the reply back."""

import ipaddress

from doorstep.cli.diagnosis import ovn_drops, switch_trace
from doorstep.cli.diagnosis.steps import SEE_AGENT, BrokenError
from doorstep.cli.diagnosis.switch_trace import Journey
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.devices import BRIDGE, GATEWAY_PORT
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.model.addresses import (
    GATEWAY_MAC,
    LINK_LOCAL,
    METADATA_V4,
    METADATA_V6,
    POOL_MAC,
    is_ipv4,
    link_local_of,
)
from doorstep.common.model.switch import Interface, Switch

_GUEST_PORT = 49152


class Datapath:
    """`interface` is None for an external port, whose packets come from another machine."""

    def __init__(
        self,
        settings: Settings,
        switch: Switch,
        port: PlannedPort,
        interface: Interface | None,
        service: tuple[str, int],
        is_ipv6: bool = False,
    ) -> None:
        self._settings, self._switch, self._port, self._interface = settings, switch, port, interface
        self._transport, self._number = service
        self._is_ovn = port.metadata_port is not None
        self._service_mac = port.metadata_port.mac if port.metadata_port else GATEWAY_MAC
        own, attachment = switch.own_interfaces, port.attachment
        self._outer, self._inner, self._gateway = own[attachment.outer], own[attachment.inner], own[GATEWAY_PORT]
        # A guest reaches the IPv6 address from its link-local one, which is all that port security admits to it.
        self.address = next((each for each in port.addresses if is_ipv4(each) and not is_ipv6), LINK_LOCAL)
        self.slot = port.slots[self.address]
        if self.address == LINK_LOCAL:
            self._guest = link_local_of(port.mac)
            self.translated = str(ipaddress.IPv6Network(self.slot)[int(ipaddress.IPv6Address(self._guest)) % 2**64])
        else:
            self._guest, self.translated = self.address, self.slot
        self._metadata = METADATA_V4 if is_ipv4(self.address) else METADATA_V6

    def there(self) -> str:
        request = self._packet(self._port.mac, self._service_mac, self._guest, self._metadata, is_reply=False)
        journey = None
        if self._interface:
            vlan = f",dl_vlan={self._port.vlan}" if self._is_ovn and self._port.vlan else ""
            journey = self._follow(self._interface, request + vlan)
            self._require(journey, self._outer, "the request", "egress")
        if self._is_ovn or journey is None:
            journey = self._follow(self._inner, request)
        is_own = any(f"{rule.cookie:#x}" in self._port.flows.cookies for rule in journey.rules)
        if (BRIDGE, self._gateway.ofport) not in journey.outputs or not is_own:
            raise BrokenError(f"{BRIDGE} has no flow that takes the request to the gateway", SEE_AGENT)
        return f"{self._transport} {self._guest} to {self._metadata} port {self._number} reaches the gateway"

    def back(self) -> str:
        reply = self._packet(GATEWAY_MAC, POOL_MAC, self._metadata, self.translated, is_reply=True)
        journey = self._follow(self._gateway, reply, is_reply=True)
        if (BRIDGE, self._inner.ofport) not in journey.outputs:
            raise BrokenError(f"{BRIDGE} has no flow that takes the reply to the guest", SEE_AGENT)
        if self._interface is None:
            return f"reaches {self._outer.bridge}"
        if self._is_ovn:
            reply = self._packet(self._service_mac, self._port.mac, self._metadata, self._guest, is_reply=True)
            journey = self._follow(self._outer, reply, is_reply=True)
        self._require(journey, self._interface, "the reply", "ingress")
        return f"reaches {self._interface.name}"

    def into(self) -> None:
        """Follow a connection that the gateway opens to the service's port inside the guest."""
        if self._is_ovn and self._interface:
            opening = self._packet(self._service_mac, self._port.mac, self._metadata, self._guest, is_reply=False)
            self._require(self._follow(self._outer, opening), self._interface, "the connection", "ingress")

    def _follow(self, start: Interface, packet: str, is_reply: bool = False) -> Journey:
        return switch_trace.follow(
            self._settings.ovs_rundir, start.bridge, f"in_port={start.ofport},{packet}", is_reply
        )

    def _packet(self, from_mac: str, to_mac: str, source: str, target: str, is_reply: bool) -> str:
        transport = self._transport
        protocol, field = (transport, "nw") if is_ipv4(source) else (f"{transport}6", "ipv6")
        ports = (self._number, _GUEST_PORT) if is_reply else (_GUEST_PORT, self._number)
        flags = f",tcp_flags={'syn|ack' if is_reply else 'syn'}" if transport == "tcp" else ""
        return (
            f"{protocol},dl_src={from_mac},dl_dst={to_mac},{field}_src={source},{field}_dst={target},nw_ttl=64,"
            f"{transport}_src={ports[0]},{transport}_dst={ports[1]}{flags}"
        )

    def _require(self, journey: Journey, goal: Interface, what: str, direction: str) -> None:
        if (goal.bridge, goal.ofport) in journey.outputs:
            return
        lost = f"{goal.bridge} does not take {what} to {goal.name}"
        if not self._is_ovn:
            raise BrokenError(f"{lost}: Doorstep's steering flow is missing, or another comes before it", SEE_AGENT)
        drop = ovn_drops.explain(self._settings, self._switch, self._port.port_id, journey)
        if drop.is_acl:
            groups = ", ".join(drop.security_groups) or "none"
            peer = f"to {self._metadata} port {self._number}" if direction == "egress" else f"from {self._metadata}"
            raise BrokenError(
                f"an OVN ACL drops {what} in {drop.stage}, matching {drop.match}; the port's security groups: {groups}",
                f"add an {direction} rule for {self._transport} {peer} to one of the port's security groups",
                step="security group",
            )
        if drop.is_port_security:
            raise BrokenError(f"{lost}: port security drops it", f"check that the port may use {self._guest}")
        where = f": it ends in {drop.stage}" if drop.stage else ""
        raise BrokenError(lost + where, "check that ovn-controller is running and connected, and see its log")
