"""Check that guests' packets get as far as br-doorstep."""

import fcntl
import re
import socket
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from doorstep.common.contracts.report import PlannedPort
from doorstep.hypervisor import commands

# ovn-controller may take this long over a port that has just been plugged.
_PATIENCE_SECONDS, _LOOK_AGAIN_SECONDS = 2.0, 0.25
_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_REQUEST = struct.Struct("16sH22x")


def is_up(name: str) -> bool:
    """A veth runs only while both its ends are up. /sys may show another namespace's links."""
    try:
        with socket.socket(socket.AF_UNIX) as handle:
            answer = fcntl.ioctl(handle, _SIOCGIFFLAGS, _REQUEST.pack(name.encode(), 0))
    except OSError:
        return False
    return bool(_REQUEST.unpack(answer)[1] & _IFF_RUNNING)


def cut_off(rundir: Path, ports: Sequence[PlannedPort], current: Callable[[], Sequence[PlannedPort]]) -> list[str]:
    """Return the IDs of the ports whose interface or attachment stays without a flow from ovn-controller."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    missing = _without_flows(rundir, ports)
    while missing and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN_SECONDS)
        # A port that has left meanwhile is no fault.
        missing = _without_flows(rundir, [port for port in current() if port.port_id in missing])
    return sorted(missing)


def _without_flows(rundir: Path, ports: Sequence[PlannedPort]) -> set[str]:
    bridges = {port.attachment.bridge for port in ports if port.ovn_ofports}
    admitted = {bridge: _admitted(rundir / f"{bridge}.mgmt") for bridge in bridges}
    return {
        port.port_id
        for port in ports
        if port.ovn_ofports and not admitted[port.attachment.bridge].issuperset(port.ovn_ofports)
    }


def _admitted(management: Path) -> set[int]:
    # The bridge is OVN's, and need allow only the version that ovn-controller speaks.
    options = ["-O", "OpenFlow13,OpenFlow15", "--no-names", "--no-stats", "--timeout=10"]
    dump = commands.run(["ovs-ofctl", *options, "dump-flows", f"unix:{management}", "table=0"])
    return set(map(int, re.findall(r"\bin_port=(\d+)", dump)))
