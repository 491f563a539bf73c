"""Move a host's guests from a stock OVN metadata agent to Doorstep.

1. Doorstep's agent starts. It builds everything, but leaves each metadata port to the interface that holds it.
2. Doorstep is checked from end to end. Up to here the stock agent serves, and a failure costs guests nothing.
3. The stock interfaces leave the bridge in one transaction, and the agent claims their ports.
4. Only then is the stock agent stopped, since its proxies answer with errors from that moment on.
5. Whatever it attached again meanwhile is detached, and its proxies and namespaces are removed.
"""

import os
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from doorstep.cli.cutover import leftovers
from doorstep.cli.cutover.leftovers import Leftover
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.report import Report, SkippedPort
from doorstep.common.contracts.troubles import Code
from doorstep.common.errors import HostError, InputError
from doorstep.common.health import agent_report, examination
from doorstep.common.ovsdb import bridge
from doorstep.common.ovsdb.local import LocalDatabase
from doorstep.common.system import commands, stock_agent
from doorstep.common.system.state import StateDirectory

# The stock agent has no channels, so their troubles are no reason to stay with it.
_HARMLESS = (Code.STOCK_AGENT, Code.CHANNEL_DOWN, Code.CHANNEL_CLASH, Code.API_CHANNEL_REFUSED)


@dataclass(frozen=True, slots=True)
class Orders:
    start: str | None
    stop: str | None
    seconds: float


class Takeover:
    def __init__(self, settings: Settings, orders: Orders, say: Callable[[str], None]) -> None:
        self._settings, self._orders, self._say = settings, orders, say
        self._start, self._stop = _words("--start", orders.start), _words("--stop", orders.stop)
        self._directory = StateDirectory(settings.state_path)
        self._local = LocalDatabase(settings.ovsdb)
        switch = self._local.connect()
        if (settings.driver or switch.default_driver) != "ovn":
            raise InputError("only OVN hosts need a takeover; here, guests move to Doorstep as soon as its agent runs")

    def describe(self) -> None:
        report, stock = agent_report.live(self._directory), stock_agent.find()
        if report:
            self._require_readiness(0)
        else:
            self._say(f"would start Doorstep's agent {_by('--start', self._orders.start)}")
            self._say("would wait until it is ready and Nova accepts its signature, and go no further otherwise")
        found = self._leftovers(report)
        for each in found:
            self._say(f"would detach {each.interface}")
        if stock:
            self._say(f"would stop {stock} {_by('--stop', self._orders.stop)}")
        for each in (each for each in found if each.namespace):
            pids = ", ".join(map(str, leftovers.proxies([each]))) or "none"
            self._say(f"would remove namespace {each.namespace} and stop its proxy (process {pids})")
        self._say("Nothing was changed.")

    def perform(self) -> None:
        is_running = agent_report.live(self._directory) is not None
        if (stock := stock_agent.find()) and not self._stop:
            raise InputError(f"{stock} is running; give --stop a command that stops it for good")
        if not is_running and not self._start:
            raise InputError("Doorstep's agent is not running; give --start a command that starts it")
        self._directory.create()
        lock = self._directory.acquire(paths.TAKEOVER_LOCK)
        try:
            if not is_running:
                self._run(self._start, "the stock agent's interfaces were not touched")
            found = set(self._detach(self._require_readiness(self._orders.seconds)))
            if self._stop:
                self._stop_stock_agent()
                found.update(self._detach(agent_report.live(self._directory)))
            # While the stock proxies are still there for a restarted stock agent to use.
            self._require_health(self._orders.seconds, "Doorstep does not serve; start the stock agent to go back")
            leftovers.remove(found)
        finally:
            os.close(lock)
        if found:
            self._say(f"removed the stock agent's proxies and namespaces ({len(found)})")
        self._say("Doorstep serves this host. To go back, start the stock agent and run `doorstep cleanup`.")

    def _require_readiness(self, seconds: float) -> Report:
        report = self._require_health(
            seconds, "Doorstep is not ready, so the stock agent's interfaces were not touched"
        )
        for port in report.ports:
            if isinstance(port, SkippedPort):
                self._say(f"note: Doorstep does not serve port {port.port_id}: {port.reason}")
        self._say(f"Doorstep is ready; ports: {len(report.planned)}")
        return report

    def _require_health(self, seconds: float, failure: str) -> Report:
        deadline = time.monotonic() + seconds
        agent_report.wait_for(self._directory, lambda each: each.in_sync, seconds)
        while True:
            report = examination.examine(self._settings)
            obstacles = [each for each in report.troubles if each.code not in _HARMLESS]
            if report.in_sync and not obstacles:
                return report
            if time.monotonic() >= deadline or any(each.code == Code.WRONG_SECRET for each in obstacles):
                why = "; ".join(each.message for each in obstacles) or "its attachments are not all in place"
                raise HostError(f"{failure}: {why}")
            time.sleep(0.5)

    def _leftovers(self, report: Report | None) -> list[Leftover]:
        return leftovers.find(self._local.connect(), _holders(report) if report else ())

    def _detach(self, report: Report | None) -> list[Leftover]:
        found, switch = self._leftovers(report), self._local.connect()
        attached = [switch.interfaces[each.interface] for each in found if each.interface in switch.interfaces]
        if attached:
            self._local.database.transact(bridge.removals(switch, attached))
            names = {each.name for each in attached}
            self._say(f"detached {', '.join(sorted(names))}")
            if not agent_report.wait_for(self._directory, lambda r: not names & _holders(r), self._orders.seconds):
                raise HostError("Doorstep has not claimed the metadata ports; restart the stock agent to go back")
        return found

    def _stop_stock_agent(self) -> None:
        consequence = "Doorstep serves, but gives way whenever the stock agent attaches an interface"
        self._run(self._stop, consequence)
        deadline = time.monotonic() + self._orders.seconds
        while stock := stock_agent.find():
            if time.monotonic() >= deadline:
                raise HostError(f"{stock} is still running; {consequence}")
            time.sleep(0.1)

    def _run(self, words: list[str], consequence: str) -> None:
        self._say(f"running {shlex.join(words)}")
        try:
            status = subprocess.run(words, stdin=subprocess.DEVNULL, timeout=self._orders.seconds or None).returncode
        except subprocess.TimeoutExpired:
            raise HostError(f"{words[0]} did not return in time; {consequence}") from None
        if status:
            raise HostError(f"{words[0]} exited with status {status}; {consequence}")


def _holders(report: Report) -> set[str]:
    return {port.held_by for port in report.planned if port.held_by}


def _words(option: str, command: str | None) -> list[str]:
    try:
        words = shlex.split(command or "")
        if words:
            commands.find(words[0])
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    except HostError:
        raise InputError(f"{option}: there is no program {words[0]!r}") from None
    return words


def _by(option: str, command: str | None) -> str:
    return f"with: {command}" if command else f"with the command that you must give as {option}"
