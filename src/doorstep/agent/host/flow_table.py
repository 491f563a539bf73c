"""Keep Doorstep's flows on one bridge as planned. Every change is one atomic bundle.

Each change also replaces the stamp, a flow that matches a hash of all the others and no frame. Flows that someone has
saved and restored thus show, even if there are as many as there should be. And a new agent can keep the last one's.
"""

import hashlib
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from doorstep.agent.host.flow_counter import FlowCounter
from doorstep.agent.plan.flows.syntax import SHARED, Flow, FlowGroups
from doorstep.common.errors import HostError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.difference import difference
from doorstep.hypervisor.openflow import BridgeFlows, RefusedFlowError

_COUNT_SECONDS = 1.0
_AUDITOR = ThreadPoolExecutor(1, "audit")


class FlowTable:
    def __init__(self, rundir: Path, bridge: str, cookie: int | None = None) -> None:
        self.switch = BridgeFlows(rundir, bridge, cookie)
        # This is None when the switch may hold anything.
        self._installed: FlowGroups | None = None
        self._counter: FlowCounter | None = None
        self._generation = self._stamp = 0
        self._hashes = PortCache()
        self._counted_at = 0.0
        self._audit: tuple[int, Future[bool]] | None = None

    def withdraw(self, cookies: Collection[int]) -> None:
        """Remove the flows that have these cookies."""
        installed, self._installed = self._installed, None
        self._bundle([f"delete table=0,cookie={cookie:#x}/-1" for cookie in cookies])
        if installed is not None:
            self._installed = {
                port_id: tuple([flow for flow in flows if flow.cookie not in cookies])
                for port_id, flows in installed.items()
            }

    def apply(self, groups: FlowGroups) -> dict[str, str]:
        """Install the flows of every port that the switch takes. Return its reason for refusing each other."""
        installed, self._installed = self._installed, None
        if self._counter is None:
            # This comes before the write, so that a restart of the switch just after it is noticed.
            self._counter = self._connect()
        if not self._generation and self._adopt(groups):
            return {}
        refused = {}
        try:
            self._write(installed, groups)
        except RefusedFlowError as error:
            refused = self._find_refused(list(difference(installed or {}, groups)[1].items()))
            if not refused or SHARED in refused:
                raise HostError(f"the switch refuses Doorstep's flows: {error}") from None
            groups = {port_id: flows for port_id, flows in groups.items() if port_id not in refused}
            self._write(installed, groups)
        self._installed = groups
        return refused

    def is_intact(self) -> bool:
        """Check the number of flows, without ever waiting for the switch."""
        if self._has_failed_audit():
            self._installed = None
        if self._installed is None or self._counter is None:
            return False
        try:
            stamps, serial = int(bool(self._installed)), 2 * self._generation
            wanted = {serial: sum(map(len, self._installed.values())) + stamps, serial + 1: stamps}
            if any(count != wanted.get(answered, count) for answered, count in self._counter.answers()):
                self._installed = None
            if time.monotonic() - self._counted_at >= _COUNT_SECONDS:
                self._counted_at = time.monotonic()
                self._counter.ask(serial)
                self._counter.ask(serial + 1, self._stamp)
        except OSError:
            self.close()
        return self._installed is not None

    def audit(self) -> None:
        """Start to compare every flow, which also finds one that was changed in place. `is_intact` gets the result.

        On a large host that takes a second, for which no new guest should wait.
        """
        if self._installed:
            lines = (str(flow) for flows in (*self._installed.values(), [self._stamp_flow()]) for flow in flows)
            self._audit = self._generation, _AUDITOR.submit(self.switch.differs_from, lines)

    def close(self) -> None:
        if self._counter:
            self._counter.close()
        self._counter = self._installed = None

    def _adopt(self, groups: FlowGroups) -> bool:
        """Writing a large host's flows again would keep its guests waiting for another second or two."""
        self._generation, stamp = 1, self._stamp_of(groups)
        if self.switch.count(f"metadata={stamp:#x}") and self.switch.count() == sum(map(len, groups.values())) + 1:
            self._installed, self._stamp = groups, stamp
            self.audit()
        return self._installed is not None

    def _has_failed_audit(self) -> bool:
        if self._audit is None or not self._audit[1].done():
            return False
        (generation, differs), self._audit = self._audit, None
        try:
            # A write in the meantime leaves the comparison to the next audit.
            return differs.result() and generation == self._generation
        except HostError:
            return False

    def _write(self, installed: FlowGroups | None, groups: FlowGroups) -> None:
        gone, come = flow_changes(installed or {}, groups)
        if installed is None:
            deletions = [f"delete {self.switch.scope}"]
        elif gone or come or bool(installed) != bool(groups):
            deletions = [f"delete_strict table=0,{flow.match}" for flow in (*gone, self._stamp_flow())]
        else:
            return
        stamp = self._stamp_of(groups)
        additions = (*come, self._stamp_flow(stamp)) if groups else ()
        self._bundle([*deletions, *(f"add {flow}" for flow in additions)])
        self._stamp = stamp

    def _stamp_of(self, groups: FlowGroups) -> int:
        total = sum([self._hashes.get(port_id, _hash, flows) for port_id, flows in groups.items()])
        self._hashes.end_pass()
        return total % 2**63 + 1

    def _stamp_flow(self, stamp: int | None = None) -> Flow:
        return Flow(self.switch.cookie or 0, f"priority=0,metadata={stamp or self._stamp:#x}", "drop")

    def _find_refused(self, suspects: Sequence[tuple[str, tuple[Flow, ...]]]) -> dict[str, str]:
        """Try the ports' flows by halves. This only adds flows that are wanted, so it disturbs no guest."""
        try:
            self._bundle([f"add {flow}" for _, flows in suspects for flow in flows])
        except RefusedFlowError as error:
            if half := len(suspects) // 2:
                return self._find_refused(suspects[:half]) | self._find_refused(suspects[half:])
            return {suspects[0][0]: str(error)}
        return {}

    def _connect(self) -> FlowCounter:
        try:
            return FlowCounter(self.switch.socket, self.switch.cookie)
        except OSError as error:
            raise HostError(f"ovs-vswitchd does not answer at {self.switch.socket}: {error.strerror}") from None

    def _bundle(self, lines: Sequence[str]) -> None:
        if lines:
            self._generation = (self._generation + 1) % 2**31
            self.switch.bundle(lines)


def _hash(flows: Sequence[Flow]) -> int:
    return int.from_bytes(hashlib.sha256("\n".join(sorted(map(str, flows))).encode()).digest()[:8])


def flow_changes(before: FlowGroups, after: FlowGroups) -> tuple[set[Flow], set[Flow]]:
    """Return the flows to delete, and those to add afterwards."""
    old, new = ({flow for flows in side.values() for flow in flows} for side in difference(before, after))
    return old - new, new - old
