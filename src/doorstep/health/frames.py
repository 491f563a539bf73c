"""Read what br-doorstep has counted and noted of the frames that got no answer."""

import re
from pathlib import Path

from doorstep.common.contracts.devices import BRIDGE
from doorstep.common.contracts.pipeline import DROP_COOKIE, DROP_COOKIE_MASK, FORWARDED_COOKIE, Drop, Register, Table
from doorstep.hypervisor.openflow import BridgeFlows


def dropped(rundir: Path) -> dict[Drop, int]:
    """Return the frames dropped for each reason since the agent last wrote all its flows."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table=0,cookie={DROP_COOKIE:#x}/{DROP_COOKIE_MASK:#x}")
    counts = {int(cookie, 16): int(n) for cookie, n in re.findall(r"cookie=(0x\w+),.* n_packets=(\d+)", listing)}
    return {reason: counts[DROP_COOKIE + reason] for reason in Drop if DROP_COOKIE + reason in counts}


def forwarded(rundir: Path) -> int:
    """Return the connections to port 80 that guests have forwarded since the agent last wrote all its flows."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table=0,cookie={FORWARDED_COOKIE:#x}/-1")
    return sum(map(int, re.findall(r" n_packets=(\d+)", listing)))


def recent_fates(rundir: Path, link_local_slot: int) -> set[int]:
    """Return each Drop and Handshake that the switch has noted for a port."""
    listing = BridgeFlows(rundir, BRIDGE).select(f"table={Table.NOTES},{Register.PORT}={link_local_slot}")
    return {int(fate, 16) for fate in re.findall(rf"{Register.FATE}=(0x\w+)", listing)}
