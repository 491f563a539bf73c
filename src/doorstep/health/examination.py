"""Check the agent's report against the host as it is now."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from msgspec.structs import asdict, replace

from doorstep.common.config.settings import Nova, Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.devices import BRIDGE, GATEWAY_PORT
from doorstep.common.contracts.lease import WAIT_SECONDS
from doorstep.common.contracts.proxy import NOVA
from doorstep.common.contracts.records import STEERING_COOKIE
from doorstep.common.contracts.report import Backend, NetworkStatus, PlannedPort, Report, Status
from doorstep.common.contracts.table import Counters
from doorstep.common.contracts.troubles import Code, Trouble
from doorstep.common.errors import HostError
from doorstep.health import agent_report, backends, issuer, probe, southbound_tls, way_in
from doorstep.hypervisor import netns
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.openflow import BridgeFlows
from doorstep.hypervisor.state import StateDirectory

NovaCheck = Callable[[StateDirectory, Nova, Sequence[PlannedPort], backends.Statistics], Trouble | None]

_PORT_FAULTS = {
    Code.ATTACHMENT_MISSING: "its attachment to br-doorstep is missing or down",
    Code.FLOWS_MISSING: "its flows are missing from Open vSwitch",
    Code.IDENTITY_MISSING: "HAProxy does not know its slots",
    Code.OVN_FLOWS_MISSING: "ovn-controller has no flow for its interface or its attachment",
}


def examine(settings: Settings) -> Status:
    directory = StateDirectory(settings.state_path)
    seen = Examination(settings, partial(agent_report.live, directory))
    down = [row["svname"] for row in backends.nova_servers(seen.statistics) if not backends.is_up(row)]
    # Whoever asks is likely to ask again. The agent turns these checks off after a while.
    with contextlib.suppress(HostError):
        seen.master.set_checks(NOVA, down, True)
    status, guest = seen.status, next((each for each in seen.status.planned if each.is_own_nic), None)
    # Only this command asks, so that an idle host costs the issuer nothing. An issuer that is away harms no metadata.
    if settings.issuer and (found := issuer.objection(settings.issuer, guest)) and found.is_for_host:
        return replace(status, troubles=(*status.troubles, Trouble(Code.ISSUER_REFUSING, found.reason)), healthy=False)
    return status


def examine_locally(settings: Settings) -> Status:
    """Count only the host's own faults. This may run every few seconds on every host, so Nova is not asked."""
    ask_agent = partial(agent_report.live, StateDirectory(settings.state_path))
    status = Examination(settings, ask_agent, check_nova=lambda *_: None).status
    return replace(status, healthy=status.is_locally_healthy)


class Examination:
    """The checks run when this is made. The metrics use what they found on the way, too.

    With no `check_nova`, Nova is asked even if it looks down, since on an idle host that news can be minutes old.
    """

    def __init__(
        self,
        settings: Settings,
        ask_agent: Callable[[], Report | None],
        check_nova: NovaCheck | None = None,
        own_flows: bool = True,
    ) -> None:
        self._settings, self._directory = settings, StateDirectory(settings.state_path)
        self.master = Master(self._directory)
        self.statistics: backends.Statistics = ()
        self.counters: Counters | None = None
        live = ask_agent()
        report = live or agent_report.saved(self._directory)
        self._troubles = [self._explained(each) for each in _that_matter(report, settings)]
        self._ports = {port.port_id: port for port in report.ports}
        self._channels = list(report.channels)
        self._nova: tuple[Backend, ...] = ()
        if report.namespace and report.has_plan:
            self._check_daemons(report.namespace)
            if own_flows:
                self._check_ports(ask_agent if live else None)
            self._check_way_in(lambda: (ask_agent() or report).planned)
            self._check_nova(check_nova, report.planned)
            self._check_channels({each.listener for each in report.used_channels})
        self._check_lease(live)
        if live is None:
            self._troubles.insert(0, self._agent_down())
        elif not live.has_plan and not live.troubles:
            self._add(Code.STARTING, "the agent is still reading its databases")
        checked = replace(
            report, troubles=tuple(self._troubles), ports=tuple(self._ports.values()), channels=tuple(self._channels)
        )
        healthy = checked.in_sync and not checked.troubles
        self.status = Status(**asdict(checked), nova=self._nova, networks=_networks(checked.planned), healthy=healthy)

    def _explained(self, trouble: Trouble) -> Trouble:
        is_southbound = trouble.code == Code.SOUTHBOUND_AWAY
        cause = southbound_tls.failure(self._settings.southbound, trouble.subject) if is_southbound else None
        return replace(trouble, message=f"{trouble.message}; {cause}") if cause else trouble

    def _add(self, code: Code, message: str) -> None:
        """Add a trouble, unless the agent has reported its kind, which it knows better."""
        if all(each.code != code for each in self._troubles):
            self._troubles.append(Trouble(code, message))

    def _ready(self) -> list[PlannedPort]:
        return [port for port in self._ports.values() if isinstance(port, PlannedPort) and port.ready]

    def _fail(self, port_id: str, reason: str) -> None:
        self._ports[port_id] = replace(self._ports[port_id], ready=False, reason=reason)

    def _fail_all(self, code: Code, message: str) -> None:
        self._add(code, message)
        for port in self._ready():
            self._fail(port.port_id, message)

    def _agent_down(self) -> Trouble:
        if not self._directory.path.is_dir():
            message = f"the agent is not running, and has no state in {self._directory.path}; is --config-file right?"
            return Trouble(Code.AGENT_DOWN, message)
        what = "does not answer" if self._directory.is_running("agent") else "is not running"
        return Trouble(Code.AGENT_DOWN, f"the agent {what}")

    def _check_lease(self, live: Report | None) -> None:
        # An HAProxy that does not answer is a trouble of its own.
        with contextlib.suppress(HostError):
            if not probe.has_lease(self.master, is_expected=bool(live and live.has_plan)):
                remedy = "it has yet to catch up with the local database" if live else "start it"
                message = f"the agent holds no lease, so guests' requests wait, for up to {WAIT_SECONDS} s; {remedy}"
                self._fail_all(Code.GUESTS_WAITING, message)

    def _check_daemons(self, namespace: str) -> None:
        try:
            self.statistics = probe.statistics(self.master)
        except HostError:
            try:
                # The master does not answer for a moment when it reloads.
                self.statistics = probe.statistics(self.master)
            except HostError as error:
                self._fail_all(Code.HAPROXY, str(error))
        try:
            self.counters = probe.responder_counters(self._directory)
        except HostError as error:
            (self._fail_all if self._settings.metadata_dir else self._add)(Code.RESPONDER, str(error))
        if not ((netns.DIRECTORY / namespace).exists() and way_in.is_up(GATEWAY_PORT)):
            self._fail_all(Code.GATEWAY, f"namespace {namespace} or its interface {GATEWAY_PORT} is missing or down")

    def _check_ports(self, ask_agent: Callable[[], Report | None] | None) -> None:
        ready = self._ready()
        try:
            faults = self._faults(ready) if ready else {}
            if faults and ask_agent and (later := ask_agent()):
                # A port that left while we looked is no fault.
                faults = self._faults([each for each in later.planned if each.port_id in faults and each.ready])
        except HostError as error:
            self._fail_all(Code.SWITCH_DOWN, f"cannot read the flows: {error}")
            return
        self._note(faults, len(ready))

    def _check_way_in(self, current: Callable[[], Sequence[PlannedPort]]) -> None:
        ready = self._ready()
        try:
            cut_off = way_in.cut_off(self._settings.ovs_rundir, ready, current)
        except HostError as error:
            self._fail_all(Code.SWITCH_DOWN, f"cannot read the flows: {error}")
            return
        self._note(dict.fromkeys(cut_off, Code.OVN_FLOWS_MISSING), len(ready))

    def _note(self, faults: dict[str, Code], checked: int) -> None:
        for port_id, code in faults.items():
            self._fail(port_id, _PORT_FAULTS[code])
        for code, count in Counter(faults.values()).items():
            self._add(code, f"for {count} of {checked} ports: {_PORT_FAULTS[code]}")

    def _faults(self, ports: Iterable[PlannedPort]) -> dict[str, Code]:
        own = BridgeFlows(self._settings.ovs_rundir, BRIDGE)
        cookies, attached, known = Counter(own.cookies()), own.port_names(), self._known_slots()

        @cache
        def steered(bridge: str) -> Counter[str]:
            dump = BridgeFlows(self._settings.ovs_rundir, bridge, STEERING_COOKIE).dump()
            return Counter(re.findall(r"(?:in_port=|output:)(\d+)", dump))

        faults = {}
        for port in ports:
            ingress, attachment = port.bridge_port, port.attachment
            if attachment.inner not in attached or not (ingress or way_in.is_up(attachment.outer)):
                faults[port.port_id] = Code.ATTACHMENT_MISSING
            elif sum(cookies[int(each, 16)] for each in port.flows.cookies) < port.flows.count or (
                ingress and steered(ingress.bridge)[str(ingress.ofport)] < port.flows.steering
            ):
                faults[port.port_id] = Code.FLOWS_MISSING
            elif known is not None and not known.issuperset(port.slots.values()):
                faults[port.port_id] = Code.IDENTITY_MISSING
        return faults

    def _known_slots(self) -> set[str] | None:
        """Return the slots in HAProxy's map, or None while HAProxy is reloading."""
        try:
            listing = self.master.ask(f"@1 show map {paths.SLOTS_MAP}")
        except HostError:
            return None
        known = set(re.findall(r"^0x[0-9a-f]+ (\S+) ", listing, re.MULTILINE))
        return known if known or not listing else None

    def _check_nova(self, check: NovaCheck | None, ports: Sequence[PlannedPort]) -> None:
        if not self.statistics or self._settings.metadata_dir:
            return
        self._nova = backends.of_nova(self.statistics)
        trouble = down = None
        if backends.are_all_down(self._nova):
            states = backends.describe(self._nova) or "it has no address"
            trouble = down = Trouble(Code.NOVA_DOWN, f"Nova is out of reach: {states}")
        if not down or (check is None and self._nova):
            trouble = (check or probe.check_nova)(self._directory, self._settings.nova, ports, self.statistics)
        if trouble:
            self._add((down or trouble).code, (down or trouble).message)

    def _inbound_failure(self) -> str:
        if not self._settings.inbound:
            return "this host has no [inbound] listen"
        return self.counters.inbound_failure if self.counters else ""

    def _check_channels(self, in_use: set[str]) -> None:
        for number, channel in enumerate(self._channels):
            # Nothing checks the backends of a channel that no local guest may use.
            if channel.listener not in in_use:
                continue
            if channel.callers:
                if failure := self._inbound_failure():
                    self._troubles.append(
                        Trouble(Code.CHANNEL_DOWN, f"channel {channel.name!r}: {failure}", channel.name)
                    )
                continue
            if self.counters and (relay := self.counters.udp.get(channel.listener)) and relay.failure:
                self._troubles.append(Trouble(Code.CHANNEL_DOWN, relay.failure, channel.name))
            servers = backends.of_channel(channel, self.statistics, self.counters)
            self._channels[number] = replace(channel, backends=servers)
            if backends.are_all_down(servers) and (servers or channel.names or channel.protocol != "dns"):
                states = backends.describe(servers) or "none has an address"
                message = f"channel {channel.name!r} has no backend that is up: {states}"
                self._troubles.append(Trouble(Code.CHANNEL_DOWN, message, channel.name))


def _that_matter(report: Report, settings: Settings) -> list[Trouble]:
    """Every host has each API channel, but its backends matter only where a guest may use it."""
    needed = {name for each in report.used_channels for name in each.names}
    needed.update(each.host for each in settings.nova.endpoints)
    unneeded = {name for each in report.channels for name in each.names} - needed
    return [each for each in report.troubles if each.code != Code.NAME_UNRESOLVED or each.subject not in unneeded]


def _networks(ports: list[PlannedPort]) -> tuple[NetworkStatus, ...]:
    attachments = {port.network_id: port.attachment.outer for port in ports}
    total, ready = Counter(port.network_id for port in ports), Counter(port.network_id for port in ports if port.ready)
    return tuple(NetworkStatus(each, attachments[each], total[each], ready[each]) for each in sorted(attachments))
