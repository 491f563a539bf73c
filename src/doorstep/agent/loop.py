"""The agent's one loop: wait for a change, take a snapshot, reconcile."""

import contextlib
import logging
import os
import select
import signal
import time
from collections.abc import Iterable

import ovs.poller

from doorstep.agent import report, sources
from doorstep.agent.metrics import Metrics
from doorstep.agent.reconciler import Outcome, Reconciler
from doorstep.agent.snapshot import Services, Snapshot
from doorstep.agent.sources.inputs import Inputs
from doorstep.agent.sources.ovn.source import OvnSource
from doorstep.agent.sources.ovs import OvsSource
from doorstep.agent.systemd import Notifier
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import paths
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import HostError
from doorstep.common.model import text
from doorstep.common.model.switch import Switch
from doorstep.common.ovsdb import database, southbound
from doorstep.common.ovsdb.local import AGENT_LOCK, LocalDatabase
from doorstep.common.system import commands, daemons, stock_agent
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
# Files and processes are looked at, and a failed step is tried again, this often.
TICK_SECONDS = 0.2
# Starting up and reconnecting pass through trouble, which is logged only if it lasts.
_GRACE_SECONDS = 1.0


class StateLostError(HostError):
    """The state folder was deleted under the agent, which must start afresh."""


class Agent:
    def __init__(self, config: ConfigSource) -> None:
        settings = config.load()
        user = daemons.unprivileged_user(settings.user)
        for program in commands.PACKAGES:
            commands.find(program)
        self._directory = StateDirectory(settings.state_path)
        self._in_takeover = self._is_takeover_running()
        if not self._in_takeover and (stock := stock_agent.find()):
            raise HostError(f"{stock} is serving this host; stop it, or see `doorstep takeover --help`")
        self._directory.create()
        self._lock = self._directory.acquire("agent")
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._inputs = Inputs(config, settings, self._directory, self._wake)
        database.use_resolver(self._inputs.names.first_address)
        self._inputs.extra_names += southbound.host_names([settings.ovsdb])
        self._local = LocalDatabase(settings.ovsdb)
        self._reconciler = Reconciler(settings, self._directory, self._local.database, user)
        self.progress = report.Progress(settings)
        self._metrics = Metrics(lambda: self.progress)
        self._saver, self._notifier = report.Saver(self._directory), Notifier()
        self._source: sources.Source | None = None
        self._services: Services | None = None
        self._applied: tuple[Snapshot | None, Switch | None, Services | None] = None, None, None
        self._outcome = Outcome()
        self._tick_due = 0.0
        self._first_seen: dict[str, float] = {}
        self._logged: set[str] = set()
        self._stopping = False

    def run(self) -> None:
        """Return on SIGTERM or SIGINT, and leave the flows, HAProxy and the responder serving."""
        signal.set_wakeup_fd(self._waker)
        signal.signal(signal.SIGHUP, lambda *_: self._inputs.read_again())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        report.serve(self._directory.listen(paths.AGENT_SOCKET), lambda: self.progress)
        if address := self._inputs.settings.metrics_listen:
            self._metrics.serve(address)
        try:
            while not self._stopping:
                if not self._turn():
                    self._sleep()
        finally:
            self._reconciler.tripwires.leave_standing()
        self._saver.follow(self.progress, at_once=True)
        LOG.info("stopping; guests are still served")

    def _turn(self) -> bool:
        """Return True after changing the host, which may have changed the databases in turn."""
        ticked = time.monotonic() >= self._tick_due
        if ticked:
            self._metrics.last_turn = time.monotonic()
            self._tick_due = time.monotonic() + TICK_SECONDS
            self._in_takeover = self._in_takeover and self._is_takeover_running()
            if not os.fstat(self._lock).st_nlink:
                raise StateLostError(f"{self._directory.path} was deleted")
        self._reconciler.tripwires.run()
        switch, snapshot = self._look()
        last_snapshot = self._applied[0]
        api_record = snapshot.api_channels if snapshot else None
        if ticked or self._services is None or api_record != (last_snapshot and last_snapshot.api_channels):
            self._services = self._inputs.services(api_record)
        inputs = snapshot, switch, self._services
        acted = False
        if snapshot is not None and switch is not None:
            changed = any(new is not old for new, old in zip(inputs, self._applied, strict=True))
            if changed or (ticked and (self._reconciler.has_drifted() or self._outcome.troubles)):
                started = time.monotonic()
                self._outcome = self._reconciler.reconcile(snapshot, switch, self._services)
                self._metrics.record(started, self._outcome)
                self._applied, acted = inputs, True
        elif ticked and self._outcome.plan is None:
            self._outcome = Outcome(troubles=self._reconciler.keep_daemons_up())
        if ticked or acted:
            self._publish()
        if ticked:
            self._saver.follow(self.progress)
        if ticked and self._source and self._is_serving():
            self._source.report_alive()
        return acted

    def _held_by_stock_agent(self) -> int:
        """Count the metadata ports that the stock agent's interfaces hold."""
        plan = self._outcome.plan
        return sum(plan.switch_ports[name].iface_id is None for name in plan.veths) if plan else 0

    def _is_serving(self) -> bool:
        """While a stock agent has a part in serving, the liveness keys are that agent's."""
        is_alone = not (self._in_takeover or self._held_by_stock_agent())
        return is_alone and self._outcome.plan is not None and self._reconciler.proxy.has_maps

    def _is_takeover_running(self) -> bool:
        return self._directory.path.is_dir() and self._directory.is_running(paths.TAKEOVER_LOCK)

    def _look(self) -> tuple[Switch | None, Snapshot | None]:
        self._local.database.run()
        switch = self._local.switch()
        if switch is None:
            return None, None
        if self._source is None:
            self._source = self._choose_source(switch)
            # Taking the lock has read from the database again.
            switch = self._local.switch() or switch
        return switch, self._source.snapshot(switch)

    def _choose_source(self, switch: Switch) -> sources.Source:
        if not self._local.database.acquire(AGENT_LOCK):
            raise HostError("another agent is already running on this host's Open vSwitch")
        settings = self._inputs.settings
        if (settings.driver or switch.default_driver) == "ovs":
            LOG.info("driver ovs")
            return OvsSource()
        chassis_name, remotes = southbound.locate(settings.southbound, switch)
        LOG.info("driver ovn, chassis %s, Southbound database %s", chassis_name, ",".join(remotes))
        self._inputs.extra_names += southbound.host_names(remotes)
        return OvnSource(settings.southbound, remotes, chassis_name, self._directory)

    def _publish(self) -> None:
        troubles = [*self._outcome.troubles, *self._inputs.troubles]
        if not self._local.database.connected:
            message = f"no connection to the local OVSDB at {self._local.database.remotes}"
            troubles.append(Trouble(Code.OVSDB_AWAY, message))
        troubles += self._source.troubles() if self._source else ()
        if held := self._held_by_stock_agent():
            message = f"the stock agent's interfaces hold metadata ports ({held}); run `doorstep takeover`"
            troubles.append(Trouble(Code.STOCK_AGENT, message))
        proxy, responder = self._reconciler.proxy, self._reconciler.responder
        self.progress = report.Progress(
            settings=self._inputs.settings,
            driver=self._source.driver if self._source else None,
            namespace=self._reconciler.gateway.namespace,
            outcome=self._outcome,
            troubles=tuple(troubles),
            starts=tuple((each.program.name, each.starts) for each in (proxy.daemon, responder.daemon)),
            reloads=proxy.reloads,
        )
        summary = troubles[0].message if troubles else f"ports served: {self._outcome.served}"
        self._notifier.update(self._outcome.is_complete, summary)
        skipped = self._outcome.plan.skipped.values() if self._outcome.plan else ()
        self._warn_once(
            lasting=[trouble.message for trouble in troubles],
            at_once=[
                f"port {text.shown(each.port_id)} is not served: {each.reason}" for each in skipped if not each.waiting
            ],
        )

    def _warn_once(self, lasting: Iterable[str], at_once: Iterable[str]) -> None:
        now = time.monotonic()
        self._first_seen = {message: self._first_seen.get(message, now) for message in lasting}
        due = {*at_once, *(message for message, since in self._first_seen.items() if now - since >= _GRACE_SECONDS)}
        for message in sorted(due - self._logged):
            LOG.warning("%s", message)
        self._logged = due

    def _sleep(self) -> None:
        poller = ovs.poller.Poller()
        self._local.database.wait(poller)
        self._reconciler.tripwires.wait(poller)
        if self._source:
            self._source.wait(poller)
        poller.fd_wait(self._wakeups, select.POLLIN)
        poller.timer_wait(max(1, int(1000 * (self._tick_due - time.monotonic())) + 1))
        poller.block()
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
            self._tick_due = 0.0

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"!")
