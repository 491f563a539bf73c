"""The flows on a guest's own bridge, for the ovs driver.

They come first in table 0, ahead of Neutron's firewall and of DVR, and take everything that a known
port sends to a metadata address. Whatever br-doorstep does not accept ends there.
"""

from collections.abc import Sequence

from doorstep.agent.plan.flows import SOLICITATION, Flow, Lease, token_of
from doorstep.common.contracts.records import STEERING_COOKIE
from doorstep.common.model.addresses import GATEWAY_MAC, METADATA_V4, METADATA_V6
from doorstep.common.model.ports import BridgePort, Port

_STEER, _FENCE = "priority=30000", "priority=29000"
_TO_METADATA = (f"ip,nw_dst={METADATA_V4}", f"ipv6,ipv6_dst={METADATA_V6}")


def port_steering(port: Port, way_in: BridgePort, leases: Sequence[Lease], patch: int) -> tuple[Flow, ...]:
    token = token_of(leases)
    questions = [f"arp,arp_op=1,arp_tpa={address}" for address in dict.fromkeys((METADATA_V4, *port.next_hops))]
    flows = [
        Flow(
            STEERING_COOKIE,
            f"{_STEER},in_port={way_in.ofport},{match}",
            f"set_field:{token}->eth_dst,output:{patch}",
        )
        for match in (*_TO_METADATA, SOLICITATION, *questions)
    ]
    reply = Flow(
        STEERING_COOKIE,
        f"{_STEER},in_port={patch},dl_src={token}",
        f"set_field:{GATEWAY_MAC}->eth_src,output:{way_in.ofport}",
    )
    return (*flows, reply)


def fence(way_in: BridgePort) -> tuple[Flow, ...]:
    """For a port that is known but not served."""
    return tuple(Flow(STEERING_COOKIE, f"{_FENCE},in_port={way_in.ofport},{match}", "drop") for match in _TO_METADATA)


def patch_fence(patch: int) -> tuple[Flow, ...]:
    return (Flow(STEERING_COOKIE, f"{_FENCE},in_port={patch}", "drop"),)
