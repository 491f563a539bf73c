"""Keeps Doorstep's flows on one bridge as planned. Every change is one atomic bundle."""

import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from doorstep.agent.host.flow_counter import FlowCounter
from doorstep.agent.plan.flows import Flow
from doorstep.common.changes import changed_keys, patched
from doorstep.common.errors import HostError
from doorstep.common.system import commands

# Flows in groups, by owner. An unchanged group is the same object, and costs nothing.
Groups = Mapping[str, tuple[Flow, ...]]

_COUNT_SECONDS = 1.0


class FlowTable:
    """With a cookie, only the flows that carry it are ours. Without, all of table 0 is."""

    def __init__(self, rundir: Path, bridge: str, cookie: int | None = None) -> None:
        self.bridge = bridge
        self._socket = rundir / f"{bridge}.mgmt"
        self._cookie = cookie
        self._scope = "table=0" if cookie is None else f"table=0,cookie={cookie:#x}/-1"
        # None when the switch may hold anything.
        self._installed: Groups | None = None
        self._counter: FlowCounter | None = None
        self._generation = 0
        self._counted_at = 0.0

    def port_names(self) -> set[str]:
        return set(re.findall(r"^ \d+\((.+)\): addr", self._ofctl("dump-ports-desc", f"unix:{self._socket}"), re.M))

    def cookies(self) -> set[int]:
        return {int(cookie, 16) for cookie in re.findall(r"cookie=(0x[0-9a-f]+)", self.dump())}

    def dump(self) -> str:
        return self._ofctl("--no-stats", "dump-flows", f"unix:{self._socket}", self._scope)

    def withdraw(self, cookies: Collection[int], owners: Iterable[str]) -> None:
        """Remove the flows with these cookies, which are all in the groups of `owners`."""
        if not cookies:
            return
        installed, self._installed = self._installed, None
        self._bundle([f"delete table=0,cookie={cookie:#x}/-1" for cookie in cookies])
        if installed is not None:
            left = {
                owner: tuple(flow for flow in installed.get(owner, ()) if flow.cookie not in cookies)
                for owner in owners
            }
            self._installed = patched(installed, (), left)

    def apply(self, groups: Groups) -> None:
        installed, self._installed = self._installed, None
        if self._counter is None:
            # Before the write, so that a restart of the switch just after it is noticed.
            self._counter = self._connect()
        if installed is None:
            self._bundle([f"delete {self._scope}", *(f"add {flow}" for flows in groups.values() for flow in flows)])
        else:
            gone, come = flow_changes(installed, groups)
            self._bundle([*(f"delete_strict table=0,{flow.match}" for flow in gone), *(f"add {flow}" for flow in come)])
        self._installed = groups

    def is_intact(self) -> bool:
        """A quick check, by count, that never waits for the switch."""
        if self._installed is None or self._counter is None:
            return False
        try:
            counts = [count for generation, count in self._counter.answers() if generation == self._generation]
            if counts and counts[-1] != sum(map(len, self._installed.values())):
                self._installed = None
            if time.monotonic() - self._counted_at >= _COUNT_SECONDS:
                self._counted_at = time.monotonic()
                self._counter.ask(self._generation)
        except OSError:
            self.close()
        return self._installed is not None

    def audit(self) -> None:
        """The slow check, which also finds a flow that was changed in place."""
        if self._installed is not None and self.differences(f for fs in self._installed.values() for f in fs):
            self._installed = None

    def differences(self, flows: Iterable[Flow]) -> list[str]:
        """Lines that start with "-" are only on the switch, and with "+" only in `flows`."""
        with open(os.memfd_create("flows"), "w") as present:
            present.write(self.dump())
            present.flush()
            arguments = [
                "ovs-ofctl",
                "-O",
                "OpenFlow13",
                "diff-flows",
                f"/dev/fd/{present.fileno()}",
                "/dev/stdin",
            ]
            return commands.run(arguments, map(str, flows), accept=(0, 2), keep_open=[present.fileno()]).splitlines()

    def close(self) -> None:
        if self._counter:
            self._counter.close()
        self._counter = self._installed = None

    def _connect(self) -> FlowCounter:
        try:
            return FlowCounter(self._socket, self._cookie)
        except OSError as error:
            raise HostError(f"ovs-vswitchd does not answer at {self._socket}: {error.strerror}") from None

    def _bundle(self, lines: Sequence[str]) -> None:
        if lines:
            self._generation = (self._generation + 1) % 2**32
            self._ofctl("--bundle", "add-flows", f"unix:{self._socket}", "-", lines=lines)

    def _ofctl(self, *arguments: str, lines: Sequence[str] = ()) -> str:
        # Without --no-names it would first fetch the name of every port.
        return commands.run(["ovs-ofctl", "-O", "OpenFlow13", "--no-names", "--timeout=20", *arguments], lines)


def flow_changes(before: Groups, after: Groups) -> tuple[set[Flow], set[Flow]]:
    """The flows to delete, and then to add."""
    owners = changed_keys(before, after)
    old, new = ({flow for owner in owners for flow in groups.get(owner, ())} for groups in (before, after))
    return old - new, new - old
