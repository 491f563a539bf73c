"""Say what became of the frames that a guest really sent, which may not be those that a trace imagines."""

from pathlib import Path

from doorstep.cli.diagnosis.steps import BrokenError
from doorstep.common.contracts.pipeline import NOTE_SECONDS, Drop, Handshake
from doorstep.common.contracts.report import PlannedPort
from doorstep.common.model.addresses import LINK_LOCAL, slot_of
from doorstep.health import frames

_LATELY = f"in the last {NOTE_SECONDS // 60} minutes"
_MOST_SHOWN = 4


def check(rundir: Path, port: PlannedPort) -> None:
    """Raise BrokenError if frames of this port have lately gone unanswered."""
    fates = frames.recent_fates(rundir, slot_of(port.slots[LINK_LOCAL]) or 0)
    if Handshake.BEGUN in fates and Handshake.COMPLETED not in fates:
        raise BrokenError(
            f"{_LATELY}, connections from the port's address were begun from another MAC, and none was completed",
            f"have the guest accept frames for {port.mac}, as a bridge does and a bond with its own MAC does not; "
            "or find the neighbour that uses this address",
        )
    if Drop.FOREIGN_ADDRESS in fates:
        own = ", ".join(port.addresses[:_MOST_SHOWN]) + ", ..." * (len(port.addresses) > _MOST_SHOWN)
        raise BrokenError(
            f"{_LATELY}, frames from this port were dropped, since their source is no served address of the VM",
            f"have the guest send from {own or 'its link-local address'}, and masquerade its containers",
        )
    if Drop.FOREIGN_MAC in fates:
        raise BrokenError(
            f"{_LATELY}, datagrams were dropped, since another VM sent them from this port's address",
            "find the neighbour that uses this address",
        )
    if Drop.VLAN_TAG in fates:
        raise BrokenError(
            f"{_LATELY}, frames from this port were dropped, since they had a VLAN tag that is no subport's",
            "have the guest route the metadata address over the untagged interface",
        )
