"""Read what br-doorstep has counted and noted of the frames that got no answer."""

import re
from pathlib import Path

from doorstep.common.contracts import drops
from doorstep.common.contracts.devices import BRIDGE
from doorstep.common.contracts.drops import Drop
from doorstep.common.system.openflow import BridgeFlows


def dropped(rundir: Path) -> dict[Drop, int]:
    """Return the frames dropped for each reason since the agent last wrote all its flows."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table=0,cookie={drops.DROP_COOKIE:#x}/{drops.DROP_COOKIE_MASK:#x}")
    counts = {int(cookie, 16): int(n) for cookie, n in re.findall(r"cookie=(0x\w+),.* n_packets=(\d+)", listing)}
    return {reason: counts[drops.DROP_COOKIE + reason] for reason in Drop if drops.DROP_COOKIE + reason in counts}


def forwarded(rundir: Path) -> int:
    """Return the connections to port 80 that guests have forwarded since the agent last wrote all its flows."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table=0,cookie={drops.FORWARDED_COOKIE:#x}/-1")
    return sum(map(int, re.findall(r" n_packets=(\d+)", listing)))


def recent_fates(rundir: Path, link_local_slot: int) -> set[int]:
    """Return each Drop and Handshake that the switch has noted for a port."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table={drops.NOTES_TABLE},{drops.PORT_REGISTER}={link_local_slot}")
    return {int(fate, 16) for fate in re.findall(rf"{drops.FATE_REGISTER}=(0x\w+)", listing)}
