"""Plan the flows of br-doorstep, which swap a guest's addresses for its slots and back.

Table 0 holds all that the agent installs, and drops the rest. This module has the flows for a
request that comes with its port's own MAC and address, and `indirect_flows` has those for any other.
Replies go only to the VM that has the address, so one who sends from another's cannot finish a handshake.

Table 1 holds one learned flow for each port, and one for the rest of each OVN network: who last
solicited the gateway, and so gets the advertisement. The gateway's kernel thus sees one neighbour
for each, however many addresses a guest makes up.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import NamedTuple

from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.contracts.drops import PORT_REGISTER
from doorstep.common.model.addresses import (
    GATEWAY_MAC,
    LINK_LOCAL,
    METADATA_V4,
    METADATA_V6,
    POOL_MAC,
    is_ipv4,
    slot_v4,
    slot_v6,
)

_RESETS, _NEIGHBOURS, _OTHER_NEIGHBOURS, _FIXED, _BROAD = (f"priority={n}" for n in (400, 300, 250, 200, 100))
_UPPER_HALF = "ffff:ffff:ffff:ffff::"
_UNTAGGED = "vlan_tci=0/0x1fff"
# A frame that is looked up in table 0 again has its stage in this register. `indirect_flows` uses 1 to 4.
STAGE, _LEAVING = "reg0", 5
# This matches a frame in the last stage, and this sends it on.
LEAVING, LEAVE = f"{STAGE}={_LEAVING}", "output:NXM_NX_REG6[0..15]"
_AS_POOL = f"set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst"
SOLICITATION = f"icmp6,icmp_type=135,icmp_code=0,nd_target={METADATA_V6}"
TO_METADATA = (f"ip,nw_dst={METADATA_V4}", f"ipv6,ipv6_dst={METADATA_V6}")


class Flow(NamedTuple):
    cookie: int
    # This includes the priority, which a strict delete needs.
    match: str
    actions: str

    def __str__(self) -> str:
        return f"cookie={self.cookie:#x},table=0,{self.match},actions={self.actions}"


# Flows are grouped by the ID of their port.
FlowGroups = Mapping[str, tuple[Flow, ...]]
# This group has the flows that belong to no port. No port can have this name, or any that begins with a space.
SHARED = " shared"


@dataclass(frozen=True, slots=True)
class Link:
    """Frames pass between br-doorstep and a guest like this."""

    attachment: int
    gateway: int
    # This matches the guest's frames. On the ovs driver it holds whatever MAC they come from.
    sender: str
    # The guest knows Doorstep by the first MAC, and replies leave br-doorstep from the second.
    service_mac: str
    reply_from: str


def link_of(port: Port, slots: Sequence[Slot], attachment: int, gateway: int) -> Link:
    if isinstance(port.ingress, MetadataPort):
        mac = port.ingress.mac
        return Link(attachment, gateway, f"in_port={attachment},dl_src={port.mac}", mac, mac)
    label = label_mac(slots)
    return Link(attachment, gateway, f"in_port={attachment},dl_dst={label}", GATEWAY_MAC, label)


def label_mac(slots: Sequence[Slot]) -> str:
    """Return a MAC that labels a port's frames on a patch link, where the number of its own port is lost."""
    return "0e:" + slots[0].owner.to_bytes(5).hex(":")


def to_gateway(gateway: int) -> str:
    return f"{_AS_POOL},output:{gateway}"


def leave_by(port: int) -> str:
    """Send the frame out of the port, by way of the stage that `hop_flows` has."""
    return f"set_field:{port:#x}->reg6,set_field:{_LEAVING:#x}->{STAGE},resubmit(,0)"


def gateway_flows(gateway: int) -> tuple[Flow, ...]:
    """While nothing listens on port 80, a guest must retry, so the kernel's refusals are dropped.

    They are the resets that carry ACK. The bare reset that ends a stale connection passes.
    """
    return tuple(
        Flow(0, f"{_RESETS},in_port={gateway},{tcp},tp_src=80,tcp_flags=+rst+ack", "drop") for tcp in ("tcp", "tcp6")
    )


def network_flows(mac: str, next_hops: Iterable[str], attachment: int, gateway: int) -> tuple[Flow, ...]:
    """Tell whoever asks on an OVN network, such as its router, the metadata port's MAC. That is no secret."""
    link = Link(attachment, gateway, f"in_port={attachment}", mac, mac)
    # No port has slot 0.
    asker = slot_v6(0, f"{attachment:x}")
    return (*_arp(link, sorted(next_hops), 0), *_discovery(link, _OTHER_NEIGHBOURS, asker, 0, attachment << 16))


def port_flows(port: Port, slots: Sequence[Slot], attachment: int, gateway: int) -> tuple[Flow, ...]:
    link, first = link_of(port, slots, attachment, gateway), slots[0]
    flows = [*_discovery(link, _NEIGHBOURS, slot_v6(first.number, "1"), first.cookie, first.number)]
    from_guest = f"{link.sender},{_UNTAGGED}"
    if not isinstance(port.ingress, MetadataPort):
        flows += _arp(link, port.next_hops, first.cookie)
        from_guest += f",dl_src={port.mac}"
    to_guest = f"set_field:{link.reply_from}->eth_src,set_field:{port.mac}->eth_dst,{leave_by(attachment)}"
    onward = f"set_field:{first.number:#x}->{PORT_REGISTER},{_AS_POOL},{leave_by(gateway)}"
    for slot in slots:
        flows += _translation(slot, from_guest, onward, to_guest, link)
    return tuple(flows)


def translated(slot: Slot) -> str:
    """Return what the gateway sees for the slot's address. A link-local address keeps its lower half."""
    if slot.address == LINK_LOCAL:
        return f"{slot_v6(slot.number)}/{_UPPER_HALF}"
    return slot_v4(slot.number) if is_ipv4(slot.address) else slot_v6(slot.number, "1")


def rewrite(field: str, value: str) -> str:
    """Write the action in the form that the switch gives back, or the audit would take every such flow for changed."""
    address, _, mask = value.partition("/")
    return f"load:{int(IPv6Address(address)) >> 64:#x}->{field}[64..127]" if mask else f"set_field:{address}->{field}"


def _translation(slot: Slot, from_guest: str, onward: str, to_guest: str, link: Link) -> Iterator[Flow]:
    band, guest = (_BROAD, f"fe80::/{_UPPER_HALF}") if slot.address == LINK_LOCAL else (_FIXED, slot.address)
    ip, metadata = ("ip", METADATA_V4) if is_ipv4(guest) else ("ipv6", METADATA_V6)
    yield Flow(
        slot.cookie,
        f"{band},{from_guest},{ip},{ip}_src={guest},{ip}_dst={metadata}",
        f"{rewrite(f'{ip}_src', translated(slot))},{onward}",
    )
    yield Flow(
        slot.cookie,
        f"{band},in_port={link.gateway},{ip},{ip}_dst={translated(slot)}",
        f"{rewrite(f'{ip}_dst', guest)},{to_guest}",
    )


def _arp(link: Link, next_hops: Iterable[str], cookie: int) -> Iterator[Flow]:
    answer = (
        "push:arp_tpa,move:arp_spa->arp_tpa,pop:arp_spa,set_field:2->arp_op,"
        f"move:arp_sha->arp_tha,set_field:{link.service_mac}->arp_sha,"
        f"move:eth_src->eth_dst,set_field:{link.reply_from}->eth_src,in_port"
    )
    for address in dict.fromkeys((METADATA_V4, *next_hops)):
        yield Flow(cookie, f"{_NEIGHBOURS},{link.sender},{_UNTAGGED},arp,arp_op=1,arp_tpa={address}", answer)


def _discovery(link: Link, band: str, asker: str, cookie: int, learned_cookie: int) -> Iterator[Flow]:
    remember = (
        f"learn(table=1,cookie={learned_cookie:#x},delete_learned,eth_type=0x86dd,ipv6_dst={asker},"
        "load:ipv6_src[]->ipv6_dst[],load:eth_src[]->eth_dst[])"
    )
    yield Flow(
        cookie,
        f"{band},{link.sender},{_UNTAGGED},{SOLICITATION}",
        f"{remember},set_field:{asker}->ipv6_src,set_field:{POOL_MAC}->nd_sll,{to_gateway(link.gateway)}",
    )
    yield Flow(
        cookie,
        f"{band},in_port={link.gateway},icmp6,icmp_type=136,icmp_code=0,ipv6_dst={asker}",
        f"resubmit(,1),set_field:{link.service_mac}->nd_tll,"
        f"set_field:{link.reply_from}->eth_src,output:{link.attachment}",
    )
