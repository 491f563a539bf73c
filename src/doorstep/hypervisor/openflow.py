"""Read and write Doorstep's flows on one bridge, with ovs-ofctl."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from doorstep.common import syscalls
from doorstep.common.errors import HostError
from doorstep.hypervisor import commands

# ovs-ofctl names the line that it cannot parse, or the OpenFlow error that the switch sent.
_REFUSAL = re.compile(r"ovs-ofctl: -:\d+: (.*)|\b(OFP[A-Z]+C_[A-Z_]+|NX[A-Z]+C?_[A-Z_]+) for")


class RefusedFlowError(HostError):
    """The switch is there, but does not take one of the flows."""


class BridgeFlows:
    """With a cookie, only the flows that carry it are Doorstep's. Without, all of table 0 is."""

    def __init__(self, rundir: Path, bridge: str, cookie: int | None = None) -> None:
        self.socket, self.cookie = rundir / f"{bridge}.mgmt", cookie
        self.scope = "table=0" if cookie is None else f"table=0,cookie={cookie:#x}/-1"

    def port_names(self) -> set[str]:
        return set(re.findall(r"^ \d+\((.+)\): addr", self._ofctl("dump-ports-desc", f"unix:{self.socket}"), re.M))

    def dump(self) -> str:
        return self._ofctl("--no-stats", "dump-flows", f"unix:{self.socket}", self.scope)

    def select(self, match: str) -> str:
        """Return the flows of any table that this picks, with their counters."""
        return self._ofctl("dump-flows", f"unix:{self.socket}", match)

    def count(self, match: str = "") -> int:
        answer = self._ofctl("dump-aggregate", f"unix:{self.socket}", f"{self.scope},{match}")
        return int(answer.rpartition("flow_count=")[2])

    def cookies(self) -> list[int]:
        """Return the cookie of each flow that has one."""
        return [int(cookie, 16) for cookie in re.findall(r"^ ?cookie=(0x[0-9a-f]+)", self.dump(), re.M)]

    def differs_from(self, flows: Iterable[str]) -> bool:
        with open(syscalls.memfd_create("flows"), "w") as present:
            present.write(self.dump())
            present.flush()
            command = ["ovs-ofctl", "-O", "OpenFlow13", "diff-flows", f"/dev/fd/{present.fileno()}", "/dev/stdin"]
            return bool(commands.run(command, flows, accept=(0, 2), keep_open=[present.fileno()]))

    def bundle(self, lines: Sequence[str]) -> None:
        """Make all of these changes, or none."""
        try:
            self._ofctl("--bundle", "add-flows", f"unix:{self.socket}", "-", lines=lines)
        except HostError as error:
            if found := _REFUSAL.search(str(error)):
                raise RefusedFlowError(found[1] or found[2]) from None
            raise

    def _ofctl(self, *arguments: str, lines: Sequence[str] = ()) -> str:
        # Without --no-names it would first fetch the name of every port.
        return commands.run(["ovs-ofctl", "-O", "OpenFlow13", "--no-names", "--timeout=20", *arguments], lines)
