"""Plan the flows that set a reply's hop limit, and that note connections which a guest has forwarded.

All ports share them. They are the last step of a frame that is leaving br-doorstep, so they hold for every way
that a reply can take.
"""

from collections.abc import Iterator

from doorstep.agent.plan.flows.syntax import Flow, at, note
from doorstep.common.contracts.pipeline import FORWARDED_COOKIE, Handshake, Rank, Register, Stage

_LEAVE = f"output:NXM_NX_{Register.OUTPUT.upper()}[0..15]"
_DSCP = "NXM_OF_IP_TOS[2..7]"
_TO_HOP_LIMIT = f"set_field:0->nw_ttl,move:{_DSCP}->NXM_NX_IP_TTL[0..5],set_field:0->ip_dscp"
# Linux and Windows send with one more than these.
_FORWARDED_ONCE = 63, 127


def hop_flows(gateway: int) -> Iterator[Flow]:
    yield Flow(0, at(Stage.LEAVING, Rank.OTHERWISE), _LEAVE)
    for tcp in ("tcp", "tcp6"):
        reply = f"in_port={gateway},{tcp},tp_src=80"
        # A match cannot say "not zero", so replies with no mark are taken first.
        yield Flow(0, f"{at(Stage.LEAVING, Rank.FAR)},{reply},ip_dscp=0", _LEAVE)
        yield Flow(0, f"{at(Stage.LEAVING, Rank.FOUND)},{reply}", f"{_TO_HOP_LIMIT},{_LEAVE}")
        for hops in _FORWARDED_ONCE:
            opening = f"{Register.OUTPUT}={gateway:#x},{tcp},tp_dst=80,tcp_flags=+syn,nw_ttl={hops}"
            match = f"{at(Stage.LEAVING, Rank.NEAR)},{opening}"
            yield Flow(FORWARDED_COOKIE, match, f"{note(Handshake.FORWARDED)},{_LEAVE}")
