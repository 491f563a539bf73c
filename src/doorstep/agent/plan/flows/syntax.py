"""Write flows, and the matches and actions that several kinds of them share."""

from collections.abc import Mapping
from ipaddress import IPv6Address
from typing import NamedTuple

from doorstep.common.contracts.pipeline import NOTE_SECONDS, Drop, Handshake, Rank, Register, Stage, Table
from doorstep.common.model.addresses import GATEWAY_MAC, METADATA_V4, METADATA_V6, POOL_MAC

AS_POOL = f"set_field:{POOL_MAC}->eth_src,set_field:{GATEWAY_MAC}->eth_dst"
SOLICITATION = f"icmp6,icmp_type=135,icmp_code=0,nd_target={METADATA_V6}"
LEAVE = f"output:NXM_NX_{Register.OUTPUT.upper()}[0..15]"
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


def at(stage: Stage, rank: Rank) -> str:
    return f"priority={rank},{Register.STAGE}={stage}"


def put(register: Register, value: int) -> str:
    return f"set_field:{value:#x}->{register}"


def enter(stage: Stage) -> str:
    return f"{put(Register.STAGE, stage)},resubmit(,0)"


def to_gateway(gateway: int) -> str:
    return f"{AS_POOL},output:{gateway}"


def leave_by(port: int) -> str:
    return f"{put(Register.OUTPUT, port)},{enter(Stage.LEAVING)}"


def note(fate: Drop | Handshake) -> str:
    """A note holds nothing of the frame's own, so no guest can make more than a few."""
    return f"learn(table={Table.NOTES},hard_timeout={NOTE_SECONDS},{Register.PORT}[],{Register.FATE}={fate})"


def rewrite(field: str, value: str) -> str:
    """Write the action in the form that the switch gives back, or the audit would take every such flow for changed."""
    address, _, mask = value.partition("/")
    return f"load:{int(IPv6Address(address)) >> 64:#x}->{field}[64..127]" if mask else f"set_field:{address}->{field}"
