"""The agent's one loop waits for a change, takes a snapshot, and reconciles."""

import contextlib
import gc
import logging
import os
import select
import signal
import time

import ovs.poller
from msgspec.structs import replace

from doorstep.agent import report, sources
from doorstep.agent.health.backend_watch import BackendWatch
from doorstep.agent.health.bridge_record import BridgeRecord
from doorstep.agent.health.chassis_record import ChassisRecord
from doorstep.agent.health.monitor import Monitor
from doorstep.agent.health.nova_checks import NovaChecks
from doorstep.agent.health.unserved_watch import UnservedWatch
from doorstep.agent.host import watchdog
from doorstep.agent.host.relocation import needs_spare, relocate, use_spare
from doorstep.agent.metrics import Metrics
from doorstep.agent.reconciler import Outcome, Reconciler
from doorstep.agent.snapshot import Services, Snapshot
from doorstep.agent.sources.choice import Choice, choose
from doorstep.agent.sources.inputs import Inputs
from doorstep.agent.sources.memory import Memory
from doorstep.agent.sources.ovn.source import OvnSource
from doorstep.agent.systemd import Notifier
from doorstep.common import syscalls
from doorstep.common.config import certificates
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import lease, paths
from doorstep.common.contracts.devices import GATEWAY_PORT
from doorstep.common.contracts.proxy import Resource
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import HostError, InputError
from doorstep.common.model import text
from doorstep.common.model.switch import Switch
from doorstep.health.tracker import Tracker
from doorstep.hypervisor import commands, daemons, links, stock_agent
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.ovsdb import internals, southbound
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
# Files and processes are looked at, and a failed step is tried again, this often. A host that is well is in less hurry.
TICK_SECONDS, _IDLE_TICK_SECONDS = 0.2, 0.5
_FOLDER_SECONDS = 2.0


class RestartError(HostError):
    """Something that the agent reads only at its start has changed. A restart fails no request."""


class Agent:
    def __init__(self, config: ConfigSource) -> None:
        if is_serving := links.exists(GATEWAY_PORT):
            # Guests are being served, so the defaults must not come into force because a file is being replaced.
            config.wait_for_content()
        settings = config.load()
        user = daemons.unprivileged_user(settings.user)
        for program in commands.PACKAGES:
            commands.find(program)
        self._directory = StateDirectory(settings.state_path)
        self._in_takeover = self._is_takeover_running()
        # Guests that Doorstep serves already need their agent, whatever else runs.
        self._stock = stock_agent.find()
        if self._stock and not (is_serving or self._in_takeover):
            raise HostError(f"{self._stock} is serving this host; stop it, or see `doorstep takeover --help`")
        if is_serving and not self._directory.stored.is_dir():
            LOG.warning("%s has been lost, and with it all that was stored there", self._directory.stored)
        relocate(self._directory, user.pw_uid)
        use_spare(self._directory)
        self._directory.create()
        self._lock = self._directory.acquire("agent")
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        checks, self._tracker = NovaChecks(Master(self._directory)), Tracker()
        self._inputs = Inputs(config, settings, self._directory, self._wake, lambda: checks.failing)
        internals.use_resolver(self._inputs.names.first_address)
        self._inputs.extra_names += southbound.host_names([settings.ovsdb])
        self._local = LocalDatabase(settings.ovsdb)
        self._reconciler = Reconciler(settings, self._directory, self._local.database, user)
        self._memory = Memory(self._directory, self._local.database)
        self.progress = report.Progress(settings)
        self._monitor = Monitor(lambda: self.progress, self._tracker, checks)
        self._unserved = UnservedWatch(self._tracker)
        self._backends, self._down = BackendWatch(Master(self._directory), self._wake), frozenset[str]()
        self._bridge_record, self._chassis_record = BridgeRecord(self._local.database), ChassisRecord(self._directory)
        self._metrics = Metrics(lambda: self.progress, self._monitor.examine)
        self._saver, self._notifier = report.Saver(self._directory), Notifier()
        self._has_switch = False
        self._source: sources.Source | None = None
        self._choice: Choice | None = None
        # This says why OVN cannot be used yet.
        self._unconfigured = ""
        self._has_tidied = False
        self._services: Services | None = None
        self._applied: tuple[Snapshot | None, Switch | None, Services | None] = None, None, None
        self._outcome = Outcome()
        self._tick_due = self._folder_due = self._acted_at = 0.0
        self._logged: set[str] = set()
        self._stopping = False

    def run(self) -> None:
        """Return on SIGTERM or SIGINT, and leave the flows, HAProxy and the responder for the next agent."""
        signal.set_wakeup_fd(self._waker)
        signal.signal(signal.SIGHUP, lambda *_: self._inputs.read_again())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        report.serve(self._directory.listen(paths.AGENT_SOCKET), lambda: self.progress)
        self._monitor.start()
        self._backends.start()
        if address := self._inputs.settings.metrics_listen:
            self._metrics.serve(address)
        watchdog.start(self._directory)
        self._reconciler.proxy.old_workers.start()
        self._reconciler.lease.start(lambda: self._source.identities() if self._source else frozenset(), self._wake)
        try:
            while not self._stopping:
                began = lease.now()
                acted = self._turn()
                self._reconciler.lease.caught_up(began)
                if not acted:
                    self._sleep()
        finally:
            self._saver.follow(self.progress, at_once=True)
        self._tell_neutron()
        LOG.info("stopping; guests wait until an agent runs again")

    def _turn(self) -> bool:
        """Return True after changing the host, which may have changed the databases in turn."""
        ticked = time.monotonic() >= self._tick_due
        if ticked:
            self._metrics.last_turn = time.monotonic()
            is_idle = self._outcome.is_complete and time.monotonic() - self._acted_at > _IDLE_TICK_SECONDS
            self._tick_due = time.monotonic() + (_IDLE_TICK_SECONDS if is_idle else TICK_SECONDS)
            self._follow_stock_agent()
            if not os.fstat(self._lock).st_nlink:
                raise RestartError(f"{self._directory.path} was deleted")
        if time.monotonic() >= self._folder_due:
            self._folder_due = time.monotonic() + _FOLDER_SECONDS
            self._check_folder()
        switch, snapshot = self._look(ticked)
        last_snapshot = self._applied[0]
        api_record = snapshot.api_channels if snapshot else None
        if ticked or self._services is None or api_record != (last_snapshot and last_snapshot.api_channels):
            self._services = self._inputs.services(api_record)
        inputs = snapshot, switch, self._services
        acted = False
        if snapshot is not None and switch is not None:
            changed = any(new is not old for new, old in zip(inputs, self._applied, strict=True))
            changed |= (ticked and self._memory.has_news()) or self._backends.down != self._down
            if changed or (ticked and (self._reconciler.has_drifted() or self._outcome.troubles)):
                started = time.monotonic()
                remembered, self._down = (
                    self._memory.follow(snapshot, switch, self._inputs.settings),
                    self._backends.down,
                )
                whole = replace(snapshot, remembered=remembered, down=self._down)
                self._outcome = self._reconciler.reconcile(whole, switch, self._services)
                self._metrics.record(started, self._outcome)
                if plan := self._outcome.plan:
                    self._backends.watch(plan.used_channels.intersection(plan.proxy.channels))
                self._applied, self._acted_at, acted = inputs, started, True
        elif ticked or switch is not self._applied[1]:
            self._outcome, self._applied = self._reconciler.stand_by(switch), inputs
        if isinstance(self._source, OvnSource) and self._source.leaving:
            self._source.tell_boots(self._memory.boot_times(self._source.leaving))
        if ticked and self._source:
            self._unserved.follow(self._outcome.plan, self._applied[1], self._source.driver)
        if ticked or acted:
            self._publish()
        if ticked:
            self._saver.follow(self.progress)
            self._tell_neutron()
        return acted

    def _check_folder(self) -> None:
        directory = self._directory
        if directory.needs_refuge() and not directory.refuge.is_dir():
            raise RestartError(f"{directory.usual.parent} is no longer root's alone")
        if directory.failure or self._outcome.troubles:
            directory.try_writing()
        if needs_spare(directory):
            raise RestartError(directory.failure)
        self._memory.save_secret()
        if self._outcome.is_complete and not self._has_tidied:
            self._has_tidied = True
            daemons.end_marked(directory, sparing=(daemons.HAPROXY, daemons.RESPONDER))
            # Compiling the templates, and reading the whole databases, took memory that is not needed again.
            gc.collect()
            syscalls.malloc_trim()

    def _held_by_stock_agent(self) -> int:
        """Count the metadata ports that the stock agent's interfaces hold."""
        plan = self._outcome.plan
        return sum(plan.switch_ports[name].iface_id is None for name in plan.veths) if plan else 0

    def _tell_neutron(self) -> None:
        verdict, switch = self._monitor.verdict, self._applied[1]
        if not (self._source and verdict and switch):
            return
        # While a stock agent has a part in serving, the liveness keys are that agent's.
        is_shared = self._in_takeover or self._held_by_stock_agent() or Code.STOCK_AGENT in verdict.codes
        alive = None if is_shared or not self._outcome.plan else verdict.healthy and not self._stopping
        if isinstance(self._source, OvnSource):
            listed = alive if self._inputs.settings.southbound.report_liveness else None
            with self._source.lock:
                self._chassis_record.write(self._source.database, verdict.record, listed, self._stopping, switch)
        else:
            self._bridge_record.write(verdict.record, switch)

    def _is_takeover_running(self) -> bool:
        return self._directory.is_running(paths.TAKEOVER_LOCK)

    def _follow_stock_agent(self) -> None:
        """Going over all processes is dear, so it waits until a takeover, or the one that was found, has ended."""
        was_in_takeover, self._in_takeover = self._in_takeover, self._is_takeover_running()
        if (was_in_takeover and not self._in_takeover) or (self._stock and not self._stock.is_running()):
            self._stock = stock_agent.find()

    def _look(self, ticked: bool) -> tuple[Switch | None, Snapshot | None]:
        self._local.database.run()
        switch = self._local.switch()
        if switch is None:
            return None, None
        if is_first := not self._has_switch:
            if not self._local.database.acquire(paths.AGENT_LOCK):
                raise HostError("another agent is already running on this host's Open vSwitch")
            # Taking the lock has read from the database again.
            self._has_switch, switch = True, self._local.switch() or switch
        if ticked or is_first:
            self._follow_driver(switch)
        return switch, self._source.snapshot(switch) if self._source else None

    def _follow_driver(self, switch: Switch) -> None:
        settings = self._inputs.settings
        try:
            choice = choose(settings, switch)
            if self._source is None:
                self._source, self._choice = choice.open(settings), choice
                self._inputs.extra_names += southbound.host_names(choice.remotes)
                LOG.info("%s", choice)
        except InputError as error:
            # A source that is open goes on as it was.
            self._unconfigured = str(error)
            return
        if choice != self._choice:
            raise RestartError(f"the host now asks for {choice}")

    def _publish(self) -> None:
        failure = self._directory.failure
        troubles = [Trouble(Code.STATE_UNWRITABLE, failure)] if failure else []
        troubles += [*self._outcome.troubles, *self._inputs.troubles, *self._unserved.troubles()]
        troubles += self._outcome.plan.clashes if self._outcome.plan else ()
        troubles += [Trouble(Code.CREDENTIALS_REFUSED, each) for each in certificates.faults(self._inputs.certificates)]
        if not self._local.database.connected:
            message = f"no connection to the local OVSDB at {self._local.database.remotes}"
            troubles.append(Trouble(Code.OVSDB_AWAY, message))
        if self._source:
            troubles += self._source.troubles()
        elif self._unconfigured:
            troubles.append(Trouble(Code.SOUTHBOUND_AWAY, self._unconfigured))
        if held := self._held_by_stock_agent():
            message = f"the stock agent's interfaces hold metadata ports ({held}); run `doorstep takeover`"
            troubles.append(Trouble(Code.STOCK_AGENT, message))
        elif self._stock and not self._in_takeover:
            troubles.append(Trouble(Code.STOCK_AGENT, f"{self._stock} is running too; run `doorstep takeover` again"))
        proxy, responder = self._reconciler.proxy, self._reconciler.responder
        self.progress = report.Progress(
            settings=self._inputs.settings,
            driver=self._source.driver if self._source else None,
            namespace=self._reconciler.gateway.namespace,
            outcome=self._outcome,
            troubles=tuple(troubles),
            starts=tuple((each.program.name, each.starts) for each in (proxy.daemon, responder.daemon)),
            reloads=proxy.reloads,
            switch=self._applied[1],
            api_channels=self._applied[0].api_channels if self._applied[0] else None,
            unserved=self._unserved.overdue,
            limited=(
                (Resource.OLD_WORKERS, proxy.old_workers.ended),
                (Resource.RESOLVER_THREADS, self._inputs.names.waits),
            ),
            certificates=self._inputs.certificates,
            old_workers=len(proxy.old_workers.pids),
        )
        summary = troubles[0].message if troubles else f"ports served: {self._outcome.served}"
        self._notifier.update(self._outcome.is_complete, summary)
        skipped = self._outcome.plan.skipped.values() if self._outcome.plan else ()
        due = {f"port {text.shown(each.port_id)} is not served: {each.reason}" for each in skipped if not each.waiting}
        # A port's trouble has had its grace already.
        self._warn_once(due.union(self._tracker.lasting("loop", dict.fromkeys(each.message for each in troubles))))

    def _warn_once(self, due: set[str]) -> None:
        for message in sorted(due - self._logged):
            LOG.warning("%s", message)
        self._logged = due

    def _sleep(self) -> None:
        poller = ovs.poller.Poller()
        self._local.database.wait(poller)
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
