"""Plan the flows that set a reply's hop limit, and that show which connections a guest has forwarded.

All ports share them. They are the last step of a frame that is leaving br-doorstep, so they hold for every way
that a reply can take.
"""

from collections.abc import Iterator

from doorstep.agent.plan.flows.syntax import LEAVE, Flow, at, note
from doorstep.common.contracts.pipeline import FORWARDED_COOKIE, Handshake, Rank, Register, Stage
from doorstep.common.model.addresses import FORWARDED_V4, METADATA_V4

_DSCP = "NXM_OF_IP_TOS[2..7]"
_TO_HOP_LIMIT = f"set_field:0->nw_ttl,move:{_DSCP}->NXM_NX_IP_TTL[0..5],set_field:0->ip_dscp"
# Linux and Windows send with these.
_USUAL_LIMITS = 64, 128


def hop_flows(gateway: int) -> Iterator[Flow]:
    yield Flow(0, at(Stage.LEAVING, Rank.OTHERWISE), LEAVE)
    for tcp, leave in (("tcp", f"set_field:{METADATA_V4}->ip_src,{LEAVE}"), ("tcp6", LEAVE)):
        reply = f"in_port={gateway},{tcp},tp_src=80"
        # A match cannot say "not zero", so replies with no mark are taken first.
        yield Flow(0, f"{at(Stage.LEAVING, Rank.FAR)},{reply},ip_dscp=0", leave)
        yield Flow(0, f"{at(Stage.LEAVING, Rank.FOUND)},{reply}", f"{_TO_HOP_LIMIT},{leave}")
    # HAProxy cannot see a hop limit, but it sees the address. Nothing forwards to the link-local one of IPv6.
    for hops, address in enumerate(FORWARDED_V4, 1):
        onward = f"set_field:{address}->ip_dst,{LEAVE}"
        for usual in _USUAL_LIMITS:
            match = f"{Register.OUTPUT}={gateway:#x},tcp,tp_dst=80,nw_ttl={usual - hops}"
            opening = f"{at(Stage.LEAVING, Rank.NEAR)},{match},tcp_flags=+syn"
            yield Flow(FORWARDED_COOKIE, opening, f"{note(Handshake.FORWARDED)},{onward}")
            yield Flow(0, f"{at(Stage.LEAVING, Rank.BY_NETWORK)},{match}", onward)
