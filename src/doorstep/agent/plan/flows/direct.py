"""Plan the flows of br-doorstep, which swap a guest's addresses for its slots and back.

These are for a request that comes with its port's own MAC and address, and `indirect` has those for any other.
Replies go only to the VM that has the address, so one who sends from another's cannot finish a handshake.

The gateway's kernel sees one IPv6 neighbour for each port, and one for the rest of each OVN network, however many
addresses a guest makes up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from doorstep.agent.plan.flows.syntax import AS_POOL, SOLICITATION, Flow, leave_by, put, rewrite, to_gateway
from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import MetadataPort
from doorstep.common.contracts.pipeline import Priority, Register, Table
from doorstep.common.model.addresses import (
    GATEWAY_MAC,
    LINK_LOCAL,
    METADATA_V4,
    METADATA_V6,
    NEXT_HOP_V4,
    NEXT_HOP_V6,
    POOL_MAC,
    is_ipv4,
    slot_v4,
    slot_v6,
)

_UPPER_HALF = "ffff:ffff:ffff:ffff::"
_UNTAGGED = "vlan_tci=0/0x1fff"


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


def gateway_flows(gateway: int) -> tuple[Flow, ...]:
    """While nothing listens on port 80, a guest must retry, so the kernel's refusals are dropped.

    They are the resets that carry ACK. The bare reset that ends a stale connection passes. An ICMP error that the
    responder has translated, and sends to the next hop, goes back in.
    """
    first = f"priority={Priority.GATEWAY},in_port={gateway}"
    flows = [Flow(0, f"{first},{tcp},tp_src=80,tcp_flags=+rst+ack", "drop") for tcp in ("tcp", "tcp6")]
    for icmp, ip, hop, own in (("icmp", "ip", NEXT_HOP_V4, METADATA_V4), ("icmp6", "ipv6", NEXT_HOP_V6, METADATA_V6)):
        back = f"set_field:{hop}->{ip}_src,set_field:{own}->{ip}_dst,{AS_POOL},in_port"
        flows.append(Flow(0, f"{first},{icmp},{ip}_dst={hop}", back))
    return tuple(flows)


def network_flows(mac: str, next_hops: Iterable[str], attachment: int, gateway: int) -> tuple[Flow, ...]:
    """Tell whoever asks on an OVN network, such as its router, the metadata port's MAC. That is no secret."""
    link = Link(attachment, gateway, f"in_port={attachment}", mac, mac)
    # No port has slot 0.
    asker = slot_v6(0, f"{attachment:x}")
    return (*_arp(link, sorted(next_hops), 0), *_discovery(link, Priority.OTHER_NEIGHBOURS, asker, 0, attachment << 16))


def port_flows(port: Port, slots: Sequence[Slot], attachment: int, gateway: int) -> tuple[Flow, ...]:
    link, first = link_of(port, slots, attachment, gateway), slots[0]
    flows = [*_discovery(link, Priority.NEIGHBOURS, slot_v6(first.number, "1"), first.cookie, first.number)]
    from_guest = f"{link.sender},{_UNTAGGED}"
    if not isinstance(port.ingress, MetadataPort):
        flows += _arp(link, port.next_hops, first.cookie)
        from_guest += f",dl_src={port.mac}"
    to_guest = f"set_field:{link.reply_from}->eth_src,set_field:{port.mac}->eth_dst,{leave_by(attachment)}"
    onward = f"{put(Register.PORT, first.number)},{AS_POOL},{leave_by(gateway)}"
    for slot in slots:
        flows += _translation(slot, from_guest, onward, to_guest, link)
    return tuple(flows)


def translated(slot: Slot) -> str:
    """Return what the gateway sees for the slot's address. A link-local address keeps its lower half."""
    if slot.address == LINK_LOCAL:
        return f"{slot_v6(slot.number)}/{_UPPER_HALF}"
    return slot_v4(slot.number) if is_ipv4(slot.address) else slot_v6(slot.number, "1")


def _translation(slot: Slot, from_guest: str, onward: str, to_guest: str, link: Link) -> Iterator[Flow]:
    band, guest = Priority.FIXED_ADDRESS, slot.address
    if guest == LINK_LOCAL:
        band, guest = Priority.ANY_LINK_LOCAL, f"fe80::/{_UPPER_HALF}"
    ip, metadata = ("ip", METADATA_V4) if is_ipv4(guest) else ("ipv6", METADATA_V6)
    yield Flow(
        slot.cookie,
        f"priority={band},{from_guest},{ip},{ip}_src={guest},{ip}_dst={metadata}",
        f"{rewrite(f'{ip}_src', translated(slot))},{onward}",
    )
    yield Flow(
        slot.cookie,
        f"priority={band},in_port={link.gateway},{ip},{ip}_dst={translated(slot)}",
        f"{rewrite(f'{ip}_dst', guest)},{to_guest}",
    )


def _arp(link: Link, next_hops: Iterable[str], cookie: int) -> Iterator[Flow]:
    answer = (
        "push:arp_tpa,move:arp_spa->arp_tpa,pop:arp_spa,set_field:2->arp_op,"
        f"move:arp_sha->arp_tha,set_field:{link.service_mac}->arp_sha,"
        f"move:eth_src->eth_dst,set_field:{link.reply_from}->eth_src,in_port"
    )
    for address in dict.fromkeys((METADATA_V4, *next_hops)):
        yield Flow(
            cookie, f"priority={Priority.NEIGHBOURS},{link.sender},{_UNTAGGED},arp,arp_op=1,arp_tpa={address}", answer
        )


def _discovery(link: Link, band: Priority, asker: str, cookie: int, learned_cookie: int) -> Iterator[Flow]:
    remember = (
        f"learn(table={Table.ASKERS},cookie={learned_cookie:#x},delete_learned,eth_type=0x86dd,ipv6_dst={asker},"
        "load:ipv6_src[]->ipv6_dst[],load:eth_src[]->eth_dst[])"
    )
    yield Flow(
        cookie,
        f"priority={band},{link.sender},{_UNTAGGED},{SOLICITATION}",
        f"{remember},set_field:{asker}->ipv6_src,set_field:{POOL_MAC}->nd_sll,{to_gateway(link.gateway)}",
    )
    yield Flow(
        cookie,
        f"priority={band},in_port={link.gateway},icmp6,icmp_type=136,icmp_code=0,ipv6_dst={asker}",
        f"resubmit(,{Table.ASKERS}),set_field:{link.service_mac}->nd_tll,"
        f"set_field:{link.reply_from}->eth_src,output:{link.attachment}",
    )
