"""Read what the planner needs: the OVS and OVN databases, files and DNS."""

from collections.abc import Hashable, Set
from typing import Any, Protocol

from doorstep.agent.snapshot import Snapshot
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.model.switch import Switch


class Source(Protocol):
    """Each driver has a source, which knows this host's ports. None of its methods blocks."""

    driver: str

    def snapshot(self, switch: Switch) -> Snapshot | None:
        """Return the same object until something changes, and None until all local ports are first known."""

    def identities(self) -> Set[Hashable]:
        """Return who each port is now, even while the loop is too busy to take a snapshot. Any thread may ask."""

    def wait(self, poller: Any) -> None:
        """Have the poller wake when there may be a new snapshot."""

    def troubles(self) -> list[Trouble]:
        """Return what keeps the source from following changes."""
