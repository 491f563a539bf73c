"""The flows of br-doorstep, which swap a guest's addresses for its slots and back.

Table 0 holds all that the agent installs, and drops the rest. Replies always go to the MAC on
record, so one who sends from another's addresses cannot finish a handshake.

Table 1 holds one learned flow for each port: the address that last solicited the gateway, which
gets the advertisement. The gateway's kernel thus sees one neighbour for each port, however many
addresses a guest makes up.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import NamedTuple

from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import MetadataPort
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

_RESETS, _NEIGHBOURS, _FIXED, _BROAD = (f"priority={number}" for number in (400, 300, 200, 100))
_UPPER_HALF = "ffff:ffff:ffff:ffff::"
SOLICITATION = f"icmp6,icmp_type=135,icmp_code=0,nd_target={METADATA_V6}"


class Flow(NamedTuple):
    cookie: int
    # This includes the priority, which a strict delete needs.
    match: str
    actions: str

    def __str__(self) -> str:
        return f"cookie={self.cookie:#x},table=0,{self.match},actions={self.actions}"


# Flows are grouped by the ID of their port.
FlowGroups = Mapping[str, tuple[Flow, ...]]
# This group has the flows that belong to no port. No port can have this name.
SHARED = " shared"


def label_mac(slots: Sequence[Slot]) -> str:
    """Return a MAC that labels a port's frames on a patch link, where the number of its own port is lost."""
    return "0e:" + slots[0].owner.to_bytes(5).hex(":")


def gateway_flows(gateway: int) -> tuple[Flow, ...]:
    """While nothing listens on port 80, a guest must retry, so the kernel's refusals are dropped.

    They are the resets that carry ACK. The bare reset that ends a stale connection passes.
    """
    return tuple(
        Flow(0, f"{_RESETS},in_port={gateway},{tcp},tp_src=80,tcp_flags=+rst+ack", "drop") for tcp in ("tcp", "tcp6")
    )


@dataclass(frozen=True, slots=True)
class _Path:
    """All of one port's flows share these fragments."""

    from_guest: str
    from_gateway: str
    to_gateway: str
    # The guest knows Doorstep by the first MAC, and replies leave br-doorstep from the second.
    service_mac: str
    reply_from: str
    to_guest: str


def port_flows(port: Port, slots: Sequence[Slot], attachment: int, gateway: int) -> tuple[Flow, ...]:
    from_guest = f"in_port={attachment},dl_src={port.mac},vlan_tci=0/0x1fff"
    if isinstance(port.ingress, MetadataPort):
        service_mac = reply_from = port.ingress.mac
    else:
        service_mac, reply_from = GATEWAY_MAC, label_mac(slots)
        from_guest += f",dl_dst={reply_from}"
    path = _Path(
        from_guest=from_guest,
        from_gateway=f"in_port={gateway}",
        to_gateway=f"set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst,output:{gateway}",
        service_mac=service_mac,
        reply_from=reply_from,
        to_guest=f"set_field:{reply_from}->eth_src,set_field:{port.mac}->eth_dst,output:{attachment}",
    )
    flows = [*_arp(port, path, slots[0].cookie), *_discovery(path, slots[0])]
    for slot in slots:
        flows += _translation(path, slot)
    return tuple(flows)


def _translation(path: _Path, slot: Slot) -> Iterator[Flow]:
    if slot.address == LINK_LOCAL:
        band, guest, translated = _BROAD, f"fe80::/{_UPPER_HALF}", f"{slot_v6(slot.number)}/{_UPPER_HALF}"
    else:
        band, guest = _FIXED, slot.address
        translated = slot_v4(slot.number) if is_ipv4(guest) else slot_v6(slot.number, "1")
    ip, metadata = ("ip", METADATA_V4) if is_ipv4(guest) else ("ipv6", METADATA_V6)
    yield Flow(
        slot.cookie,
        f"{band},{path.from_guest},{ip},{ip}_src={guest},{ip}_dst={metadata}",
        f"{_rewrite(f'{ip}_src', translated)},{path.to_gateway}",
    )
    yield Flow(
        slot.cookie,
        f"{band},{path.from_gateway},{ip},{ip}_dst={translated}",
        f"{_rewrite(f'{ip}_dst', guest)},{path.to_guest}",
    )


def _rewrite(field: str, value: str) -> str:
    """Write the action in the form that the switch gives back, or the audit would take every such flow for changed."""
    address, _, mask = value.partition("/")
    return f"load:{int(IPv6Address(address)) >> 64:#x}->{field}[64..127]" if mask else f"set_field:{address}->{field}"


def _arp(port: Port, path: _Path, cookie: int) -> Iterator[Flow]:
    answer = (
        "push:arp_tpa,move:arp_spa->arp_tpa,pop:arp_spa,set_field:2->arp_op,"
        f"set_field:{path.service_mac}->arp_sha,set_field:{port.mac}->arp_tha,"
        f"set_field:{path.reply_from}->eth_src,set_field:{port.mac}->eth_dst,in_port"
    )
    for address in dict.fromkeys((METADATA_V4, *port.next_hops)):
        yield Flow(cookie, f"{_NEIGHBOURS},{path.from_guest},arp,arp_op=1,arp_tpa={address}", answer)


def _discovery(path: _Path, slot: Slot) -> Iterator[Flow]:
    asker = slot_v6(slot.number, "1")
    remember = (
        f"learn(table=1,cookie={slot.number:#x},delete_learned,eth_type=0x86dd,ipv6_dst={asker},"
        "load:ipv6_src[]->ipv6_dst[])"
    )
    yield Flow(
        slot.cookie,
        f"{_NEIGHBOURS},{path.from_guest},{SOLICITATION}",
        f"{remember},set_field:{asker}->ipv6_src,set_field:{POOL_MAC}->nd_sll,{path.to_gateway}",
    )
    yield Flow(
        slot.cookie,
        f"{_NEIGHBOURS},{path.from_gateway},icmp6,icmp_type=136,icmp_code=0,ipv6_dst={asker}",
        f"resubmit(,1),set_field:{path.service_mac}->nd_tll,{path.to_guest}",
    )
