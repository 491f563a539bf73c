"""Notice guests whose packets never pass this host's Open vSwitch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from doorstep.cli.rehearsal.dry_plan import DryPlan

_SERVED_BY = {
    "ovn": "the gateway node that claims their external ports serves them, so it needs Doorstep or the stock agent",
    "ovs": "only neutron-metadata-agent serves them, so keep it running",
}


def notes(plan: DryPlan, devices: Path = Path("/sys/class/net")) -> Iterator[str]:
    if names := sorted(_with_virtual_functions(devices)):
        yield f"SR-IOV is on for {', '.join(names)}, and its guests bypass Open vSwitch: {_SERVED_BY[plan.driver]}"
    if count := sum(port.interface is None and port.parent_port_id is None for port in plan.served):
        yield (
            f"this node serves external ports ({count}), for SR-IOV or bare metal; "
            "every gateway node that they can fail over to needs Doorstep or the stock agent"
        )


def _with_virtual_functions(devices: Path) -> Iterator[str]:
    for path in devices.glob("*/device/sriov_numvfs"):
        with contextlib.suppress(OSError, ValueError):
            if int(path.read_text()):
                yield path.parents[1].name
