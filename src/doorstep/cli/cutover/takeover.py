"""Move a host's guests from a stock OVN metadata agent to Doorstep.

1. A rehearsal shows that no guest would lose its metadata.
2. Doorstep's agent starts. It builds everything, but leaves each metadata port to the interface that holds it.
3. Doorstep is checked from end to end. Up to here the stock agent serves, and a failure costs guests nothing.
4. The stock interfaces give up the metadata ports in one transaction, and the agent claims them.
5. Doorstep is checked again. If that fails the stock interfaces get the ports back. Else they leave the bridge.
6. Only then is the stock agent stopped, since its proxies answer with errors from that moment on.
7. Whatever it attached again meanwhile is detached, and its proxies and namespaces are removed.
"""

import os
import shlex
import time
from collections.abc import Callable, Sequence

from doorstep.cli.cutover import leftovers
from doorstep.cli.cutover.leftovers import Leftover
from doorstep.cli.cutover.orders import Orders
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.rehearsal import Rehearsal
from doorstep.common.contracts.report import Report, Status
from doorstep.common.contracts.troubles import Code
from doorstep.common.errors import HostError, InputError
from doorstep.common.model.switch import Interface
from doorstep.health import agent_report, examination
from doorstep.hypervisor import stock_agent
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory

_HARMLESS = (
    Code.STOCK_AGENT,
    # The stock agent has no channels, so their troubles are no reason to stay with it.
    *(Code.CHANNEL_DOWN, Code.CHANNEL_CLASH, Code.API_CHANNEL_REFUSED),
    # The rehearsal has judged these port by port.
    *(Code.BINDING_MISSING, Code.METADATA_PORT_MISSING),
)
_NEXT = "correct the cause and run this again, or remove Doorstep with `doorstep rollback --stop COMMAND`"
# Guests go without metadata for as long as the check after the switch keeps failing.
_MOST_OUTAGE_SECONDS = 10.0


class Takeover:
    def __init__(self, settings: Settings, orders: Orders, rehearse: Callable[[], Rehearsal], allow_loss: bool) -> None:
        self._settings, self._orders, self._say = settings, orders, orders.say
        self._rehearse, self._allow_loss = rehearse, allow_loss
        self._directory = StateDirectory(settings.state_path)
        self._local = LocalDatabase(settings.ovsdb)
        # The rehearsal promised that these ports would be served.
        self._promised: set[str] = set()
        switch = self._local.connect()
        if (settings.driver or switch.default_driver) != "ovn":
            raise InputError("only OVN hosts need a takeover; here, guests move to Doorstep as soon as its agent runs")

    def describe(self) -> None:
        self._require_rehearsal()
        report, stock = agent_report.live(self._directory), stock_agent.find()
        if report:
            self._require_readiness(0)
        else:
            self._say(f"would start Doorstep's agent {_by('--start', self._orders.start)}")
            self._say("would wait until it is ready and Nova answers it, and go no further otherwise")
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
        orders, is_running = self._orders, agent_report.live(self._directory) is not None
        if (stock := stock_agent.find()) and not orders.stop:
            raise InputError(f"{stock} is running; give --stop a command that stops it for good")
        if not is_running and not orders.start:
            raise InputError("Doorstep's agent is not running; give --start a command that starts it")
        self._require_rehearsal()
        self._directory.create()
        lock = self._directory.acquire(paths.TAKEOVER_LOCK)
        try:
            if not is_running:
                orders.run(orders.start, "the stock agent's interfaces were not touched")
            found = set(self._switch_over(self._require_readiness(orders.seconds), can_go_back=stock is not None))
            if orders.stop:
                self._stop_stock_agent()
                found.update(self._switch_over(agent_report.live(self._directory), can_go_back=False))
            leftovers.remove(found)
        finally:
            os.close(lock)
        if found:
            self._say(f"removed the stock agent's proxies and namespaces ({len(found)})")
        self._say("Doorstep serves this host. `doorstep rollback` goes back.")

    def _require_rehearsal(self) -> None:
        rehearsal = self._rehearse()
        for note in rehearsal.notes:
            self._say(f"note: {note}")
        if rehearsal.troubles:
            raise HostError(f"{'; '.join(each.message for each in rehearsal.troubles)}; nothing was changed")
        for port in (port for port in rehearsal.ports if port.reason):
            fate = "would lose its metadata" if port.lost else "gets no metadata from either agent"
            self._say(f"port {port.port_id} {fate}: {port.reason}")
        if rehearsal.lost and not self._allow_loss:
            count = len(rehearsal.lost)
            raise HostError(f"ports would lose their metadata ({count}), so nothing was changed; see --allow-loss")
        self._promised = {port.port_id for port in rehearsal.ports if port.served}

    def _require_readiness(self, seconds: float) -> Report:
        try:
            report = self._require_health(seconds)
        except HostError as error:
            raise HostError(f"Doorstep is not ready, and the stock interfaces are in place: {error}; {_NEXT}") from None
        self._say(f"Doorstep is ready; ports: {len(report.planned)}")
        return report

    def _require_health(self, seconds: float) -> Report:
        deadline = time.monotonic() + seconds
        agent_report.wait_for(self._directory, lambda each: each.in_sync, seconds)
        while obstacles := self._obstacles(status := examination.examine(self._settings)):
            if time.monotonic() >= deadline or any(each.code == Code.WRONG_SECRET for each in status.troubles):
                raise HostError("; ".join(obstacles))
            time.sleep(0.5)
        return status

    def _obstacles(self, status: Status) -> list[str]:
        obstacles = [each.message for each in status.troubles if each.code not in _HARMLESS]
        for port_id in sorted(self._promised - {port.port_id for port in status.planned}):
            obstacles += [f"port {port_id} is not served: {p.reason}" for p in status.ports if p.port_id == port_id]
        return obstacles or ([] if status.in_sync else ["its attachments are not all in place"])

    def _leftovers(self, report: Report | None) -> list[Leftover]:
        return leftovers.find(self._local.connect(), _holders(report) if report else ())

    def _switch_over(self, report: Report | None, can_go_back: bool) -> list[Leftover]:
        found, switch = self._leftovers(report), self._local.connect()
        attached = [switch.interfaces[each.interface] for each in found if each.interface in switch.interfaces]
        names = {each.name for each in attached}
        seconds = min(self._orders.seconds, _MOST_OUTAGE_SECONDS) if can_go_back else self._orders.seconds
        try:
            if attached:
                self._local.database.transact(bridge.claims(dict.fromkeys(names)))
                if not agent_report.wait_for(self._directory, lambda each: not names & _holders(each), seconds):
                    raise HostError("it has not claimed the metadata ports")
            self._require_health(seconds)
        except (HostError, KeyboardInterrupt) as error:
            why = str(error) or "this was interrupted"
            if not can_go_back:
                raise HostError(f"Doorstep does not serve: {why}; `doorstep rollback` goes back") from None
            self._put_back(attached)
            raise HostError(f"Doorstep did not serve, so the stock agent has its ports back: {why}; {_NEXT}") from None
        if attached:
            self._local.database.transact(bridge.removals(switch, attached))
            self._say(f"detached {', '.join(sorted(names))}")
        return found

    def _put_back(self, interfaces: Sequence[Interface]) -> None:
        theirs = {each.name: each.iface_id for each in interfaces if each.iface_id}
        # Doorstep's agent would give way by itself, but it may be what has failed.
        ours = [name for name, each in self._local.connect().own_interfaces.items() if each.iface_id in theirs.values()]
        if theirs:
            self._local.database.transact(bridge.claims({**dict.fromkeys(ours), **theirs}))

    def _stop_stock_agent(self) -> None:
        consequence = "Doorstep serves, but gives way whenever the stock agent attaches an interface"
        self._orders.run(self._orders.stop, consequence)
        deadline = time.monotonic() + self._orders.seconds
        while stock := stock_agent.find():
            if time.monotonic() >= deadline:
                raise HostError(f"{stock} is still running; {consequence}")
            time.sleep(0.1)


def _holders(report: Report) -> set[str]:
    return {port.held_by for port in report.planned if port.held_by}


def _by(option: str, words: list[str]) -> str:
    return f"with: {shlex.join(words)}" if words else f"with the command that you must give as {option}"
