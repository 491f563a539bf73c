"""Whether guests are served: the agent's report, checked against the host as it is now."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import cache

from doorstep.agent.host.flow_table import FlowTable
from doorstep.agent.plan.wiring import GATEWAY_PORT
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.records import STEERING_COOKIE
from doorstep.common.contracts.table import Json
from doorstep.common.contracts.troubles import Trouble
from doorstep.common.errors import HostError
from doorstep.common.health import agent_report, backends, probe
from doorstep.common.model.switch import BRIDGE
from doorstep.common.system import links, netns, state
from doorstep.common.system.haproxy_master import Master
from doorstep.common.system.state import StateDirectory

SecretCheck = Callable[[StateDirectory, str], Trouble | None]

_PORT_FAULTS = {
    "attachment_missing": "its attachment to br-doorstep is missing",
    "flows_missing": "its flows are missing from Open vSwitch",
    "identity_missing": "HAProxy does not know its slots",
}


def examine(settings: Settings) -> Json:
    """The agent's report, with more troubles, the backends' states and `healthy`."""
    directory = StateDirectory(settings.state_path)
    return Examination(settings, lambda: agent_report.live(directory)).report


class Examination:
    def __init__(
        self, settings: Settings, ask_agent: Callable[[], Json | None], check_secret: SecretCheck = probe.check_secret
    ) -> None:
        self._settings, self._directory = settings, StateDirectory(settings.state_path)
        self.master = Master(self._directory)
        self.statistics: backends.Statistics = ()
        self.counters: Json = {}
        live = ask_agent()
        self.report = live or agent_report.saved(self._directory)
        if self.report["namespace"] and self.report.get("has_plan", True):
            self._check_services()
            self._check_ports(ask_agent if live else None)
            self._check_backends(check_secret)
        if live is None:
            self.report["troubles"].insert(0, asdict(self._agent_down()))
        elif not live.get("has_plan", True) and not live["troubles"]:
            self._add("starting", "the agent is still reading its databases")
        self.report.setdefault("nova", [])
        self.report["networks"] = _networks(self.report["ports"])
        self.report["healthy"] = self.report["in_sync"] and not self.report["troubles"]

    def _add(self, code: str, message: str) -> None:
        if all(each["code"] != code for each in self.report["troubles"]) or code == "channel_down":
            self.report["troubles"].append(asdict(Trouble(code, message)))

    def _agent_down(self) -> Trouble:
        if not self._directory.path.is_dir():
            message = f"the agent is not running, and has no state in {self._directory.path}; is --config-file right?"
            return Trouble("agent_down", message)
        what = "does not answer" if self._directory.is_running("agent") else "is not running"
        served = sum(port["ready"] for port in self.report["ports"])
        effect = f"; the ports that it set up ({served}) are still served, but no change is followed" if served else ""
        return Trouble("agent_down", f"the agent {what}{effect}")

    def _check_services(self) -> None:
        try:
            self.statistics = self.master.statistics()
        except HostError:
            try:
                # The master is deaf for a moment when it reloads.
                self.statistics = self.master.statistics()
            except HostError as error:
                self._fail_all("haproxy", str(error))
        try:
            self.counters = probe.responder_counters(self._directory)
        except HostError as error:
            (self._fail_all if self._settings.metadata_dir else self._add)("responder", str(error))
        if not ((netns.DIRECTORY / self.report["namespace"]).exists() and links.exists(GATEWAY_PORT)):
            self._fail_all(
                "gateway", f"namespace {self.report['namespace']} or its interface {GATEWAY_PORT} is missing"
            )

    def _fail_all(self, code: str, message: str) -> None:
        self._add(code, message)
        for port in self.report["ports"]:
            if port["ready"]:
                port.update(ready=False, reason=message)

    def _check_ports(self, ask_agent: Callable[[], Json | None] | None) -> None:
        ready = {port["port_id"]: port for port in self.report["ports"] if port["ready"]}
        try:
            faults = self._faults(list(ready.values())) if ready else {}
            if faults and ask_agent and (later := ask_agent()):
                # A port that left while we looked is no fault.
                faults = self._faults([each for each in later["ports"] if each["port_id"] in faults and each["ready"]])
        except HostError as error:
            self._fail_all("switch_down", f"cannot read the flows: {error}")
            return
        for port_id, code in faults.items():
            ready[port_id].update(ready=False, reason=_PORT_FAULTS[code])
        for code, count in Counter(faults.values()).items():
            self._add(code, f"for {count} of {len(ready)} ports: {_PORT_FAULTS[code]}")

    def _faults(self, ports: list[Json]) -> dict[str, str]:
        rundir = self._settings.ovs_rundir
        own = FlowTable(rundir, BRIDGE)
        cookies, attached = Counter(re.findall(r"cookie=(0x[0-9a-f]+)", own.dump())), own.port_names()

        @cache
        def steered(bridge: str) -> Counter[str]:
            dump = FlowTable(rundir, bridge, STEERING_COOKIE).dump()
            return Counter(re.findall(r"(?:in_port=|output:)(\d+)", dump))

        known = self._known_slots()
        faults = {}
        for port in ports:
            way_in, flows = port.get("bridge_port"), port.get("flows", {"cookies": [], "count": 0, "steering": 0})
            attachment = port["attachment"]
            if attachment["inner"] not in attached or not (way_in or links.exists(attachment["outer"])):
                faults[port["port_id"]] = "attachment_missing"
            elif sum(cookies[each] for each in flows["cookies"]) < flows["count"] or (
                way_in and steered(way_in["bridge"])[str(way_in["ofport"])] < flows["steering"]
            ):
                faults[port["port_id"]] = "flows_missing"
            elif known is not None and not known.issuperset(port["slots"].values()):
                faults[port["port_id"]] = "identity_missing"
        return faults

    def _known_slots(self) -> set[str] | None:
        """None if HAProxy is reloading."""
        try:
            listing = self.master.ask(f"@1 show map {state.GUESTS_MAP}")
        except HostError:
            return None
        known = set(re.findall(r"^0x[0-9a-f]+ (\S+) ", listing, re.MULTILINE))
        return known if known or not listing else None

    def _check_backends(self, check_secret: SecretCheck) -> None:
        if self.statistics and not self._settings.metadata_dir:
            servers = self.report["nova"] = backends.of_nova(self.statistics)
            if backends.are_all_down(servers):
                self._add("nova_down", f"Nova is out of reach: {backends.describe(servers) or 'it has no address'}")
            elif trouble := check_secret(self._directory, self._settings.nova.secret):
                self._add(trouble.code, trouble.message)
        for channel in self.report["channels"]:
            servers = channel["backends"] = backends.of_channel(channel, self.statistics, self.counters)
            if backends.are_all_down(servers):
                states = backends.describe(servers) or "none has an address"
                self._add("channel_down", f"channel {channel['name']!r} has no backend that is up: {states}")


def _networks(ports: list[Json]) -> list[Json]:
    networks: dict[str, Json] = {}
    for port in (port for port in ports if "network_id" in port):
        fresh = {"network_id": port["network_id"], "attachment": port["attachment"]["outer"], "ports": 0, "ready": 0}
        network = networks.setdefault(port["network_id"], fresh)
        network["ports"] += 1
        network["ready"] += port["ready"]
    return [networks[key] for key in sorted(networks)]
