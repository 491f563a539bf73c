"""Follow one port, step by step, from its interface to Nova or to a channel's backends."""

import contextlib
import ipaddress
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from doorstep.cli.diagnosis import frames, policy
from doorstep.cli.diagnosis.datapath import Datapath
from doorstep.cli.diagnosis.steps import SEE_AGENT, BrokenError, Step
from doorstep.common.config import certificates, credentials
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.devices import GATEWAY_PORT
from doorstep.common.contracts.grants import grants_for
from doorstep.common.contracts.identity import MapEntry, Route, signature
from doorstep.common.contracts.lease import exemption
from doorstep.common.contracts.report import ChannelReport, PlannedPort, Report, SkippedPort
from doorstep.common.errors import HostError, InputError
from doorstep.common.model import text
from doorstep.common.model.addresses import METADATA_V4
from doorstep.common.model.switch import Interface, Switch
from doorstep.health import backends, issuer, nova, probe
from doorstep.health.nova_client import NovaClient
from doorstep.hypervisor import commands, netns, responder_control
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory
from doorstep.responder import instances

# Each check has a name. It returns what it found, or None if that is not worth a line, or raises BrokenError.
Checks = Iterator[tuple[str, Callable[[], str | None]]]


def matching_ports(report: Report, switch: Switch, wanted: str) -> list[PlannedPort | SkippedPort]:
    """An instance with several ports matches each, as does an address that several networks use."""
    key = wanted.strip().lower()
    with contextlib.suppress(ValueError):
        key = str(ipaddress.ip_interface(key).ip)

    def is_among(*names: str | None) -> bool:
        return key in (name.lower() for name in names if name)

    named = {name for name, each in switch.interfaces.items() if is_among(name, each.iface_id, each.vm_id)}
    ports = [
        port
        for port in report.ports
        if port.interface in named
        or is_among(port.port_id, port.instance_id, port.interface)
        or (isinstance(port, PlannedPort) and is_among(port.mac, *port.addresses))
    ]
    return ports or [
        SkippedPort(port_id=each.iface_id or each.name, instance_id=each.vm_id, reason="", interface=each.name)
        for each in (switch.interfaces[name] for name in sorted(named))
    ]


def no_such_port(wanted: str) -> Step:
    finding = f"no port on this host has the ID, instance, address or interface {text.shown(wanted)}"
    remedy = "run this on the guest's hypervisor; a port that is not served is found only by its ID or interface"
    return Step("interface", False, finding, remedy)


def steps(
    settings: Settings, switch: Switch, report: Report, port: PlannedPort | SkippedPort, channel_name: str | None
) -> Iterator[Step]:
    """Yield each step up to the first that is broken."""
    channel = _channel_named(report, channel_name, port) if channel_name else None
    if isinstance(port, PlannedPort):
        checks = _Trace(settings, switch, report, port, channel).checks()
    else:
        checks = _checks_of_unserved(switch, report, port)
    for name, check in checks:
        try:
            if (finding := check()) is not None:
                yield Step(name, True, finding)
        except BrokenError as error:
            yield Step(error.step or name, False, error.finding, error.remedy)
            return
        except HostError as error:
            yield Step(name, False, str(error), SEE_AGENT)
            return


def _checks_of_unserved(switch: Switch, report: Report, port: SkippedPort) -> Checks:
    def binding() -> str:
        if port.reason:
            raise BrokenError(port.reason, "correct the port where it is defined; it is then served at once")
        if report.pid is None or not report.has_plan:
            cause = next((each.message for each in report.troubles), "the agent is not running")
            raise BrokenError(f"the port has not been set up: {cause}", SEE_AGENT)
        if report.driver == "ovn":
            remedy = f"a guest's interface must be on {switch.integration_bridge}, with its port's ID as iface-id"
            raise BrokenError("the interface is no guest's", remedy)
        remedy = "enable the `doorstep` extension of Neutron's OVS agent, or on a plain host run `doorstep port add`"
        raise BrokenError("the interface's port carries no facts", remedy)

    yield "interface", lambda: _check_interface(switch, port.interface)
    yield "binding", binding


def _check_interface(switch: Switch, name: str | None) -> str:
    if name is None:
        return "none on this host"
    found = switch.interfaces.get(name)
    if found is None:
        raise BrokenError(f"{name} is on no bridge", "check that the instance is running on this host")
    if not found.is_open:
        remedy = f"check that the instance is running; `ovs-vsctl get Interface {name} error` gives the cause"
        raise BrokenError(f"Open vSwitch cannot open {name}", remedy)
    if found.link_down:
        raise BrokenError(f"{name} is down", f"check that the instance is running, and `ip link show {name}`")
    return f"{name} is port {found.ofport} of {found.bridge}"


class _Trace:
    def __init__(
        self, settings: Settings, switch: Switch, report: Report, port: PlannedPort, channel: ChannelReport | None
    ) -> None:
        self._settings, self._switch, self._report, self._port, self._channel = settings, switch, report, port, channel
        self._directory = StateDirectory(settings.state_path)
        self._master = Master(self._directory)
        self._is_udp = channel is not None and channel.protocol in ("udp", "dns")
        self._service = "udp" if self._is_udp else "tcp", channel.port if channel else 80
        # The `slot` step sets this.
        self._entry: MapEntry

    def checks(self) -> Checks:
        port = self._port
        name = port.interface or next(
            (p.interface for p in self._report.ports if p.port_id == port.parent_port_id), None
        )
        yield "interface", lambda: _check_interface(self._switch, name)
        owner = f"instance {port.instance_id}" if port.instance_id else f"subport of {port.parent_port_id}"
        identity = f"{owner}, project {port.project_id}, network {port.network_id}"
        yield "binding", lambda: "; ".join((identity, *port.omissions))
        yield "attachment", self._attachment
        if self._channel and self._channel.callers:
            yield from self._inbound_checks(self._channel, self._switch.interfaces.get(name or ""))
            return
        interface: Interface | None = self._switch.interfaces.get(name or "")
        path = Datapath(self._settings, self._switch, port, interface, self._service)
        yield "flows", path.there
        yield "reply", path.back
        yield "responder" if self._is_udp else "haproxy", self._listener
        if not self._is_udp:
            yield "slot", lambda: self._slot(path)
        if not self._channel:
            yield "policy", lambda: policy.check(self._settings.ovs_rundir, port, self._entry)
        if channel := self._channel:
            yield "grant", lambda: self._grant(channel)
            if channel.served_names:
                yield "name", self._resolver
            yield "backends", lambda: self._backends(channel)
        elif self._settings.metadata_dir:
            yield "metadata_dir", self._folder
        else:
            if self._entry.route != Route.DIRECT:
                yield "responder", self._responder
            yield "nova", self._nova
        yield "lease", self._lease
        yield "frames", lambda: frames.check(self._settings.ovs_rundir, port)
        if not self._channel:
            yield "identity", self._identity

    def _inbound_checks(self, channel: ChannelReport, interface: Interface | None) -> Checks:
        def listener() -> str:
            if not self._settings.inbound:
                raise BrokenError("this host has no listener for inbound channels", "set the options of [inbound]")
            self._check_certificates(credentials.inbound_paths(self._settings.inbound))
            return f"lets {', '.join(channel.callers)} in"

        yield "grant", lambda: self._grant(channel)
        yield "listener", listener
        yield "flows", Datapath(self._settings, self._switch, self._port, interface, self._service).into

    def _identity(self) -> str | None:
        settings, port = self._settings.issuer, self._port
        if not (settings and port.is_own_nic) or port.metadata_policy.policy.identity == "off":
            return None
        self._check_certificates(credentials.issuer_paths(settings))
        if found := issuer.objection(settings, port):
            raise BrokenError(found.reason, "see the issuer's log, and run `doorstep issuer --check` there")
        return "the issuer would sign a token for this port"

    def _check_certificates(self, files: Sequence[Path]) -> None:
        if faults := certificates.faults(each for each in self._report.certificates if Path(each.file) in files):
            raise BrokenError(faults[0], "replace that file")

    def _attachment(self) -> str:
        attachment = self._port.attachment
        if holder := self._port.held_by:
            finding = f"the stock agent's interface {holder} holds the metadata port"
            raise BrokenError(finding, "run `doorstep takeover`")
        for name in (attachment.outer, attachment.inner, GATEWAY_PORT):
            found = self._switch.own_interfaces.get(name)
            if found is None or not found.is_open or found.link_down:
                raise BrokenError(f"{name} is {'down' if found and found.is_open else 'missing'}", SEE_AGENT)
        if not (netns.DIRECTORY / self._report.namespace).exists():
            raise BrokenError(f"namespace {self._report.namespace} is missing", SEE_AGENT)
        return f"{attachment.outer} joins {attachment.bridge} to br-doorstep"

    def _listener(self) -> str:
        (transport, number), namespace = self._service, self._report.namespace
        if self._is_udp:
            self._responder()
        else:
            self._master.processes()
        if not commands.run(["ss", "-Hln", f"--{transport}", f"sport = :{number}"], namespace=namespace):
            raise BrokenError(f"nothing listens on {transport} port {number} in the gateway", SEE_AGENT)
        return f"listens on {transport} port {number} in namespace {namespace}"

    def _responder(self) -> str:
        probe.responder_counters(self._directory)
        return "answers"

    def _slot(self, path: Datapath) -> str:
        value = self._look_up(paths.SLOTS_MAP, path.translated)
        if value is None or (entry := MapEntry.decode(value)).port_id != self._port.port_id:
            raise BrokenError(f"HAProxy does not know slot {path.slot} as this port's", SEE_AGENT)
        self._entry = entry
        return f"{path.slot} stands for this port's {path.address}"

    def _look_up(self, name: str, key: str) -> str | None:
        """The answer may hold a signature, so it is never shown."""
        found = re.search(r'found=yes.* value="([^"]*)"', self._master.ask(f"@1 get map {name} {key}"))
        return found[1] if found else None

    def _lease(self) -> None:
        if self._channel and self._look_up(paths.GRANTS_MAP, exemption(self._channel.listener)):
            return
        if not probe.has_lease(self._master, is_expected=self._report.pid is not None):
            raise BrokenError("the agent holds no lease, so the guest's requests wait", SEE_AGENT)

    def _grant(self, channel: ChannelReport) -> str:
        if not channel.is_open_to(self._port):
            remedy = (
                f"add it to the channel's networks in {self._settings.channels_file}"
                if channel.source == "file"
                else "open it with `openstack network channel enable`"
            )
            raise BrokenError(f"channel {channel.name} is not open on network {self._port.network_id}", remedy)
        grants = grants_for(channel.listener, self._port)
        if not self._is_udp and not any(self._look_up(paths.GRANTS_MAP, grant) for grant in grants):
            raise BrokenError("HAProxy does not have the grant", SEE_AGENT)
        names = f", as {', '.join(channel.served_names)}" if channel.served_names else ""
        announced = channel.announces and f", and announced as its {channel.announces}"
        return f"channel {channel.name} is open to this port{names}{announced}"

    def _resolver(self) -> str:
        if resolver := next(
            (c for c in self._report.channels if c.protocol == "dns" and c.is_open_to(self._port)), None
        ):
            return f"channel {resolver.name} answers these names with {METADATA_V4}"
        return f"no dns channel is open to this port, so the guest itself must resolve these names to {METADATA_V4}"

    def _backends(self, channel: ChannelReport) -> str:
        if self._is_udp:
            servers = backends.of_channel(channel, (), responder_control.counters(self._directory))
        else:
            servers = backends.of_channel(channel, self._master.statistics(), None)
        if channel.protocol == "dns" and not (servers or channel.names):
            return "none, so it answers only the names of channels"
        if backends.are_all_down(servers):
            remedy = "start a backend, and check that this host can resolve and reach it"
            raise BrokenError(backends.describe(servers) or "no backend has an address", remedy)
        return backends.describe(servers)

    def _instance(self) -> str:
        if not self._entry.instance_id:
            remedy = "ask through the parent port, or set subport_identity = parent if the two are of one project"
            raise BrokenError("a subport belongs to no instance, so it gets 404", remedy)
        return self._entry.instance_id

    def _folder(self) -> str:
        root, instance_id = self._settings.metadata_dir, self._instance()
        assert root is not None
        try:
            instances.answer(root, instance_id=instance_id, project_id="", guest_address="", path="/")
        except InputError as error:
            raise BrokenError(str(error), "correct that; `doorstep check` tests every instance's folder") from None
        self._responder()
        status = probe.ask_responder(self._directory, self._entry.key)
        if status == 404:
            raise BrokenError("instance.toml names another project", f"set it to {self._port.project_id}")
        if status != 200:
            raise BrokenError(f"the responder cannot read {root / instance_id}", "let its user read the folder")
        return f"{root / instance_id} is served"

    def _nova(self) -> str:
        instance_id, project_id = self._instance(), self._entry.project_id
        statistics = probe.statistics(self._master)
        servers, client = backends.of_nova(statistics), NovaClient.through_haproxy(self._directory, statistics)
        status = client.ask(instance_id, project_id, self._entry.signature)
        if status == 403 and (second := self._settings.nova.second_secret):
            status = client.ask(instance_id, project_id, signature(second, instance_id))
        if status is None:
            self._check_certificates(credentials.nova_paths(self._settings.nova))
            remedy = "check Nova's metadata API, and nova_metadata_host, nova_metadata_port and the TLS options"
            raise BrokenError(f"Nova does not answer: {backends.describe(servers) or 'it has no address'}", remedy)
        if status == 403:
            raise BrokenError(*nova.WRONG_SECRET.message.split("; "))
        if status == 404 and client.ask(nova.NOBODY, project_id, "0") != 403:
            raise BrokenError("Nova ignores the signed identity", "set [neutron] service_metadata_proxy = true in Nova")
        if status == 404:
            remedy = "the port's device_id and project must be the instance's; with cells, ask the instance's own cell"
            raise BrokenError(f"Nova has no instance {instance_id} in project {project_id}", remedy)
        if status != 200:
            raise BrokenError(f"Nova answers with status {status}", "see the log of Nova's metadata API")
        return f"accepts the signature and knows the instance ({backends.describe(servers)})"


def _channel_named(report: Report, name: str, port: PlannedPort | SkippedPort) -> ChannelReport:
    """The name may be a channel's own, or one that it serves. Of several, that which is open to the port counts."""
    ranked = sorted(report.channels, key=lambda each: isinstance(port, PlannedPort) and each.is_open_to(port))
    channels, folded = {each.name: each for each in ranked}, name.strip().lower().removesuffix(".")
    serving = [
        each for wanted in (f"*.{folded.partition('.')[2]}", folded) for each in ranked if wanted in each.served_names
    ]
    if serving and name not in channels:
        return serving[-1]
    if name not in channels:
        if cause := next((each.message for each in report.troubles if each.subject == name), None):
            raise InputError(cause)
        raise InputError(f"this host serves no channel {text.shown(name)}{text.suggestion(name, channels)}")
    return channels[name]
