"""The agent's one loop: wait for a change, take a snapshot, reconcile."""

import contextlib
import logging
import os
import select
import signal
import time
from collections.abc import Iterable

import ovs.poller

from doorstep.agent import metrics_server, report
from doorstep.agent.inputs import Inputs
from doorstep.agent.liveness import Liveness
from doorstep.agent.plan import wiring
from doorstep.agent.plan.host import Offer
from doorstep.agent.reconciler import Outcome, Reconciler
from doorstep.agent.sources.ovn.source import OvnSource
from doorstep.agent.sources.ovs import OvsSource
from doorstep.agent.systemd import Notifier
from doorstep.agent.timings import Timings
from doorstep.common.changes import Memo
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.model import text
from doorstep.common.model.ports import Snapshot
from doorstep.common.model.switch import Switch
from doorstep.common.ovsdb import database, southbound
from doorstep.common.ovsdb.local import AGENT_LOCK, LocalDatabase
from doorstep.common.system import commands, daemons, state, stock_agent
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
# How often files and processes are looked at, and a failed step is tried again.
TICK_SECONDS = 0.2
# Starting up and reconnecting pass through trouble, which is logged only if it lasts.
_GRACE_SECONDS = 1.0


class StateLostError(HostError):
    """The state folder was deleted under the agent, which must start afresh."""


class Agent:
    def __init__(self, source: ConfigSource) -> None:
        settings = source.load()
        user = daemons.unprivileged_user(settings.user)
        for program in commands.PACKAGES:
            commands.find(program)
        self.directory = StateDirectory(settings.state_path)
        self._in_takeover = self._is_takeover_running()
        if not self._in_takeover and (rival := stock_agent.find()):
            raise HostError(f"{rival} is serving this host; stop it, or see `doorstep takeover --help`")
        self.directory.create()
        self._lock = self.directory.claim("agent")
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.inputs = Inputs(source, settings, self.directory, self._wake)
        database.use_resolver(self.inputs.names.first_address)
        self.inputs.extra_names += southbound.host_names([settings.ovsdb])
        self._local = LocalDatabase(settings.ovsdb)
        self.reconciler = Reconciler(settings, self.directory, self._local, user)
        self.progress = report.Progress()
        self.timings = Timings()
        self._saver, self._notifier = report.Saver(self.directory), Notifier()
        # How many metadata ports the stock agent's interfaces hold.
        self._holders, self._count_holders = 0, Memo(wiring.count_standing_by)
        self._source: OvnSource | OvsSource | None = None
        self._liveness: Liveness | None = None
        self._offer: Offer | None = None
        self._applied: tuple[Snapshot | None, Switch | None, Offer | None] = None, None, None
        self._outcome = Outcome()
        self._tick_due = 0.0
        self._first_seen: dict[str, float] = {}
        self._logged: set[str] = set()
        self._stopping = False

    def run(self) -> None:
        """Returns on SIGTERM or SIGINT, and leaves flows, HAProxy and the responder serving."""
        signal.set_wakeup_fd(self._waker)
        signal.signal(signal.SIGHUP, lambda *_: self.inputs.read_again())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        report.serve(self.directory.listen(state.AGENT_SOCKET), lambda: self.progress)
        if address := self.inputs.settings.metrics_listen:
            metrics_server.serve(address, self)
        try:
            while not self._stopping:
                if not self._turn():
                    self._sleep()
        finally:
            self.reconciler.tripwires.leave_standing()
        self._saver.follow(self.progress, at_once=True)
        LOG.info("stopping; guests are still served")

    def _turn(self) -> bool:
        """True if it changed the host, which may have changed the databases in turn."""
        ticked = time.monotonic() >= self._tick_due
        if ticked:
            self.timings.last_turn = time.monotonic()
            self._tick_due = time.monotonic() + TICK_SECONDS
            self._in_takeover = self._in_takeover and self._is_takeover_running()
            if not os.fstat(self._lock).st_nlink:
                raise StateLostError(f"{self.directory.path} was deleted")
        self.reconciler.tripwires.run()
        switch, snapshot = self._look()
        last_snapshot = self._applied[0]
        api_record = snapshot.api_channels if snapshot else None
        if ticked or self._offer is None or api_record != (last_snapshot and last_snapshot.api_channels):
            self._offer = self.inputs.offer(api_record)
        inputs = snapshot, switch, self._offer
        acted = False
        if snapshot is not None and switch is not None:
            changed = any(new is not old for new, old in zip(inputs, self._applied, strict=True))
            if changed or (ticked and (self.reconciler.has_drifted() or self._outcome.troubles)):
                self._reconcile(snapshot, switch, self._offer)
                self._applied, acted = inputs, True
        if ticked and self._outcome.plan is None:
            self.reconciler.keep_services_up()
        if ticked or acted:
            self._publish()
        if ticked:
            self._saver.follow(self.progress)
        if ticked and self._liveness and self._is_serving():
            self._liveness.beat()
        return acted

    def _reconcile(self, snapshot: Snapshot, switch: Switch, offer: Offer) -> None:
        started = time.monotonic()
        self._outcome = self.reconciler.reconcile(snapshot, switch, offer)
        self.timings.record(started, self._outcome)
        plan = self._outcome.plan
        self._holders = self._count_holders(None, plan.veths, plan.plugs) if plan else 0

    def _is_serving(self) -> bool:
        """While a stock agent has a part in it, the liveness keys are that agent's."""
        is_alone = not (self._in_takeover or self._holders)
        return is_alone and self._outcome.plan is not None and self.reconciler.proxy.has_maps

    def _is_takeover_running(self) -> bool:
        return self.directory.path.is_dir() and self.directory.is_running(stock_agent.TAKEOVER_LOCK)

    def _look(self) -> tuple[Switch | None, Snapshot | None]:
        self._local.database.run()
        switch = self._local.switch()
        if switch is None:
            return None, None
        if self._source is None:
            self._source = self._choose_source(switch)
            # Claiming the switch has read from the database again.
            switch = self._local.switch() or switch
        if isinstance(self._source, OvnSource):
            self._source.database.run()
        return switch, self._source.snapshot(switch)

    def _choose_source(self, switch: Switch) -> OvnSource | OvsSource:
        if not self._local.database.claim(AGENT_LOCK):
            raise HostError("another agent is already running on this host's Open vSwitch")
        settings = self.inputs.settings
        if (settings.driver or switch.default_driver) == "ovs":
            LOG.info("driver ovs")
            return OvsSource()
        chassis_name, remotes = southbound.locate(settings.southbound, switch)
        LOG.info("driver ovn, chassis %s, Southbound database %s", chassis_name, ",".join(remotes))
        self.inputs.extra_names += southbound.host_names(remotes)
        connection = southbound.connect(settings.southbound, remotes, chassis_name)
        if settings.southbound.report_liveness:
            self._liveness = Liveness(connection, self.directory, chassis_name, switch.integration_bridge)
        return OvnSource(connection, settings.southbound.monitor_all)

    def _publish(self) -> None:
        troubles = [*self._outcome.troubles, *self.inputs.troubles]
        if not self._local.database.connected:
            troubles.append(
                Trouble("ovsdb_away", f"no connection to the local OVSDB at {self._local.database.remotes}")
            )
        driver = None if self._source is None else "ovs"
        if isinstance(self._source, OvnSource):
            driver, connection = "ovn", self._source.database
            if not connection.connected:
                message = f"no connection to the Southbound database at {connection.remotes}; known ports are served"
                troubles.append(Trouble("southbound_away", message))
        if self._holders:
            message = f"the stock agent's interfaces hold metadata ports ({self._holders}); run `doorstep takeover`"
            troubles.append(Trouble("stock_agent", message))
        self.progress = report.Progress(driver, self.reconciler.gateway.namespace, self._outcome, tuple(troubles))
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
        due = {
            *at_once,
            *(message for message, since in self._first_seen.items() if now - since >= _GRACE_SECONDS),
        }
        for message in sorted(due - self._logged):
            LOG.warning("%s", message)
        self._logged = due

    def _sleep(self) -> None:
        poller = ovs.poller.Poller()
        self._local.database.wait(poller)
        self.reconciler.tripwires.wait(poller)
        if isinstance(self._source, OvnSource):
            self._source.database.wait(poller)
        poller.fd_wait(self._wakeups, select.POLLIN)
        poller.timer_wait(max(1, int(1000 * (self._tick_due - time.monotonic())) + 1))
        poller.block()
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
            self._tick_due = 0.0

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"!")
