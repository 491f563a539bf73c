"""The flows of br-doorstep, which swap a guest's addresses for its slots and back.

Table 0 holds all that the agent installs, and drops the rest. Replies always go to the MAC on
record, so one who sends from another's addresses cannot finish a handshake.

Table 1 holds one learned flow for each port: the address that last solicited the gateway, which
gets the advertisement. The gateway's kernel thus sees one neighbour for each port, however many
addresses a guest makes up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import NamedTuple

from doorstep.agent.plan import slots
from doorstep.common.model.addresses import (
    GATEWAY_MAC,
    LINK_LOCAL,
    METADATA_V4,
    METADATA_V6,
    POOL_MAC,
    slot_v4,
    slot_v6,
)
from doorstep.common.model.ports import MetadataPort, Port

_RESETS, _NEIGHBOURS, _FIXED, _BROAD = (f"priority={number}" for number in (400, 300, 200, 100))
_UPPER_HALF = "ffff:ffff:ffff:ffff::"
SOLICITATION = f"icmp6,icmp_type=135,icmp_code=0,nd_target={METADATA_V6}"


class Flow(NamedTuple):
    cookie: int
    # With its priority: what a strict delete needs.
    match: str
    actions: str

    def __str__(self) -> str:
        return f"cookie={self.cookie:#x},table=0,{self.match},actions={self.actions}"


class Lease(NamedTuple):
    address: str
    claim: int
    slot: int

    @property
    def cookie(self) -> int:
        return slots.cookie(self.claim, self.slot)


def token_of(leases: Sequence[Lease]) -> str:
    """A MAC that names a port on a patch link, where the number of its own port is lost."""
    return "0e:" + leases[0].claim.to_bytes(5).hex(":")


def gateway_flows(gateway: int) -> tuple[Flow, ...]:
    """While nothing listens on port 80, a guest must retry, so the kernel's refusals are dropped.

    They are the resets that carry ACK. The bare reset that ends a stale connection passes.
    """
    return tuple(
        Flow(0, f"{_RESETS},in_port={gateway},{tcp},tp_src=80,tcp_flags=+rst+ack", "drop") for tcp in ("tcp", "tcp6")
    )


@dataclass(frozen=True, slots=True)
class _Path:
    """Fragments that all of one port's flows share."""

    from_guest: str
    from_gateway: str
    to_gateway: str
    # The MAC that the guest knows Doorstep by, and the one that leaves br-doorstep.
    face: str
    reply_from: str
    to_guest: str


def port_flows(port: Port, leases: Sequence[Lease], attachment: int, gateway: int) -> tuple[Flow, ...]:
    from_guest = f"in_port={attachment},dl_src={port.mac},vlan_tci=0/0x1fff"
    if isinstance(port.way_in, MetadataPort):
        face = reply_from = port.way_in.mac
    else:
        face, reply_from = GATEWAY_MAC, token_of(leases)
        from_guest += f",dl_dst={reply_from}"
    path = _Path(
        from_guest=from_guest,
        from_gateway=f"in_port={gateway}",
        to_gateway=f"set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst,output:{gateway}",
        face=face,
        reply_from=reply_from,
        to_guest=f"set_field:{reply_from}->eth_src,set_field:{port.mac}->eth_dst,output:{attachment}",
    )
    flows = [*_arp(port, path, leases[0].cookie), *_discovery(path, leases[0])]
    for lease in leases:
        flows += _translation(path, lease)
    return tuple(flows)


def _translation(path: _Path, lease: Lease) -> Iterator[Flow]:
    if lease.address == LINK_LOCAL:
        band, guest, stand_in = _BROAD, f"fe80::/{_UPPER_HALF}", f"{slot_v6(lease.slot)}/{_UPPER_HALF}"
    else:
        band, guest = _FIXED, lease.address
        stand_in = slot_v4(lease.slot) if "." in guest else slot_v6(lease.slot, "1")
    ip, metadata = ("ip", METADATA_V4) if "." in guest else ("ipv6", METADATA_V6)
    yield Flow(
        lease.cookie,
        f"{band},{path.from_guest},{ip},{ip}_src={guest},{ip}_dst={metadata}",
        f"{_rewrite(f'{ip}_src', stand_in)},{path.to_gateway}",
    )
    yield Flow(
        lease.cookie,
        f"{band},{path.from_gateway},{ip},{ip}_dst={stand_in}",
        f"{_rewrite(f'{ip}_dst', guest)},{path.to_guest}",
    )


def _rewrite(field: str, value: str) -> str:
    """In the form that the switch gives back, or the audit would take every such flow for changed."""
    address, _, mask = value.partition("/")
    return f"load:{int(IPv6Address(address)) >> 64:#x}->{field}[64..127]" if mask else f"set_field:{address}->{field}"


def _arp(port: Port, path: _Path, cookie: int) -> Iterator[Flow]:
    answer = (
        "push:arp_tpa,move:arp_spa->arp_tpa,pop:arp_spa,set_field:2->arp_op,"
        f"set_field:{path.face}->arp_sha,set_field:{port.mac}->arp_tha,"
        f"set_field:{path.reply_from}->eth_src,set_field:{port.mac}->eth_dst,in_port"
    )
    for address in dict.fromkeys((METADATA_V4, *port.next_hops)):
        yield Flow(cookie, f"{_NEIGHBOURS},{path.from_guest},arp,arp_op=1,arp_tpa={address}", answer)


def _discovery(path: _Path, lease: Lease) -> Iterator[Flow]:
    asker = slot_v6(lease.slot, "1")
    remember = (
        f"learn(table=1,cookie={lease.slot:#x},delete_learned,eth_type=0x86dd,ipv6_dst={asker},"
        "load:ipv6_src[]->ipv6_dst[])"
    )
    yield Flow(
        lease.cookie,
        f"{_NEIGHBOURS},{path.from_guest},{SOLICITATION}",
        f"{remember},set_field:{asker}->ipv6_src,set_field:{POOL_MAC}->nd_sll,{path.to_gateway}",
    )
    yield Flow(
        lease.cookie,
        f"{_NEIGHBOURS},{path.from_gateway},icmp6,icmp_type=136,icmp_code=0,ipv6_dst={asker}",
        f"resubmit(,1),set_field:{path.face}->nd_tll,{path.to_guest}",
    )
