"""Plan the flows that set a reply's hop limit, and that note connections which a guest has forwarded.

All ports share them. They are the last step of a frame that is leaving br-doorstep, so they hold for every way
that a reply can take.
"""

from collections.abc import Iterator

from doorstep.agent.plan.flows import LEAVE, LEAVING, Flow
from doorstep.agent.plan.indirect_flows import note
from doorstep.common.contracts.drops import FORWARDED_COOKIE, Handshake

_DSCP = "NXM_OF_IP_TOS[2..7]"
_TO_HOP_LIMIT = f"set_field:0->nw_ttl,move:{_DSCP}->NXM_NX_IP_TTL[0..5],set_field:0->ip_dscp"
# Linux and Windows send with one more than these.
_FORWARDED_ONCE = 63, 127


def hop_flows(gateway: int) -> Iterator[Flow]:
    yield Flow(0, f"priority=1000,{LEAVING}", LEAVE)
    for tcp in ("tcp", "tcp6"):
        reply = f"{LEAVING},in_port={gateway},{tcp},tp_src=80"
        # A match cannot say "not zero", so replies with no mark are taken first.
        yield Flow(0, f"priority=1003,{reply},ip_dscp=0", LEAVE)
        yield Flow(0, f"priority=1002,{reply}", f"{_TO_HOP_LIMIT},{LEAVE}")
        for hops in _FORWARDED_ONCE:
            opening = f"{LEAVING},reg6={gateway:#x},{tcp},tp_dst=80,tcp_flags=+syn,nw_ttl={hops}"
            yield Flow(FORWARDED_COOKIE, f"priority=1004,{opening}", f"{note(Handshake.FORWARDED)},{LEAVE}")
