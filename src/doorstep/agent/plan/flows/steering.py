"""Plan the flows on a guest's own bridge, for the ovs driver.

They come first in table 0, ahead of Neutron's firewall and of DVR, and take everything that a known
port sends to a metadata address. Whatever br-doorstep does not accept ends there.
"""

from collections.abc import Sequence

from doorstep.agent.plan.flows.direct import label_mac
from doorstep.agent.plan.flows.syntax import SOLICITATION, TO_METADATA, Flow
from doorstep.agent.plan.slots import Slot
from doorstep.agent.snapshot import Port
from doorstep.common.contracts.devices import BridgePort
from doorstep.common.contracts.records import STEERING_COOKIE
from doorstep.common.model.addresses import GATEWAY_MAC, METADATA_V4

_STEER, _FENCE = "priority=30000", "priority=29000"


def port_steering(port: Port, ingress: BridgePort, slots: Sequence[Slot], patch: int) -> tuple[Flow, ...]:
    label = label_mac(slots)
    questions = [f"arp,arp_op=1,arp_tpa={address}" for address in dict.fromkeys((METADATA_V4, *port.next_hops))]
    flows = [
        Flow(
            STEERING_COOKIE,
            f"{_STEER},in_port={ingress.ofport},{match}",
            f"set_field:{label}->eth_dst,output:{patch}",
        )
        for match in (*TO_METADATA, SOLICITATION, *questions)
    ]
    reply = Flow(
        STEERING_COOKIE,
        f"{_STEER},in_port={patch},dl_src={label}",
        f"set_field:{GATEWAY_MAC}->eth_src,output:{ingress.ofport}",
    )
    return (*flows, reply)


def fence(ingress: BridgePort) -> tuple[Flow, ...]:
    """Drop the metadata packets of a port that is known but not served."""
    return tuple(Flow(STEERING_COOKIE, f"{_FENCE},in_port={ingress.ofport},{match}", "drop") for match in TO_METADATA)


def patch_fence(patch: int) -> tuple[Flow, ...]:
    return (Flow(STEERING_COOKIE, f"{_FENCE},in_port={patch}", "drop"),)
