"""Plan the flows that refuse a connection before its handshake ends, while no backend could take it.

The switch cannot make a reset, so the gateway's kernel does: the SYN goes to port 0, where nothing can listen.
The real port rides in the address, and is put back in the reset.
"""

from collections.abc import Iterator

from doorstep.agent.plan.flows.syntax import LEAVE, Flow, at
from doorstep.common.contracts.pipeline import Rank, Register, Stage
from doorstep.common.model.addresses import METADATA_V4, METADATA_V6, REFUSING_V4, REFUSING_V6

_FAMILIES = ("tcp", "ip", REFUSING_V4, METADATA_V4), ("tcp6", "ipv6", REFUSING_V6, METADATA_V6)


def reset_flows(gateway: int) -> Iterator[Flow]:
    for tcp, ip, refusing, metadata in _FAMILIES:
        match = f"{at(Stage.LEAVING, Rank.FOUND)},in_port={gateway},{tcp},{ip}_src={refusing},tp_src=0"
        yield Flow(0, match, f"move:{ip}_src[0..15]->tcp_src[],set_field:{metadata}->{ip}_src,{LEAVE}")


def refusal_flows(gateway: int, port: int, slot: int | None) -> Iterator[Flow]:
    """Refuse the guest with this link-local slot, or every guest."""
    sender = "" if slot is None else f",{Register.PORT}={slot}"
    for tcp, ip, refusing, _ in _FAMILIES:
        opening = f"{tcp},tp_dst={port},tcp_flags=+syn-ack"
        match = f"{at(Stage.LEAVING, Rank.NEAR)},{Register.OUTPUT}={gateway:#x}{sender},{opening}"
        address = f"set_field:{refusing.partition('/')[0]}->{ip}_dst,move:tcp_dst[]->{ip}_dst[0..15]"
        yield Flow(0, match, f"{address},set_field:0->tcp_dst,{LEAVE}")
