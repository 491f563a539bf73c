"""Run `doorstep connect`."""

import argparse
import contextlib
import os
import socket
import syslog
import threading
import time
from urllib.parse import quote

from doorstep.cli.diagnosis import trace
from doorstep.cli.diagnosis.datapath import Datapath
from doorstep.cli.diagnosis.steps import BrokenError
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import inbound
from doorstep.common.contracts.devices import GATEWAY_DEVICE
from doorstep.common.contracts.report import PlannedPort, Report
from doorstep.common.errors import HostError, InputError
from doorstep.common.model import text
from doorstep.common.model.addresses import link_local_of, slot_of, slot_to_dial
from doorstep.common.model.switch import Switch
from doorstep.health import agent_report, probe
from doorstep.hypervisor import netns, ownership
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory

_CONNECT_SECONDS, _PIECE_BYTES = 5, 65536


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    settings = source.load()
    directory, switch = StateDirectory(settings.state_path), LocalDatabase(settings.ovsdb).connect()
    report = _vouched_report(directory)
    port = _port(report, switch, arguments.guest)
    _log(settings, inbound.log_line("connect", port, arguments.port, quote(os.environ.get("SUDO_USER", "root"))))
    with _dial(settings, switch, report, port, arguments) as connection:
        # A successor at the same address could have been the one that answered.
        if all(each.slots != port.slots for each in _vouched_report(directory).planned):
            raise HostError(f"port {port.port_id} has gone")
        threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
        try:
            with open(1, "wb", closefd=False) as output:
                while piece := connection.recv(_PIECE_BYTES):
                    output.write(piece)
                    output.flush()
        except (ConnectionResetError, ConnectionAbortedError):
            raise HostError("the connection was reset") from None
    return 0


def _vouched_report(directory: StateDirectory) -> Report:
    if not (probe.has_lease(Master(directory), is_expected=True) and (report := agent_report.live(directory))):
        raise HostError("the agent holds no lease, so nothing shows which VM has the address; see `doorstep status`")
    return report


def _port(report: Report, switch: Switch, wanted: str) -> PlannedPort:
    found = trace.matching_ports(report, switch, wanted)
    if len({each.instance_id or each.port_id for each in found}) > 1:
        raise InputError(
            f"{text.shown(wanted)} is several VMs'; name one of the ports {', '.join(each.port_id for each in found)}"
        )
    if served := [each for each in found if isinstance(each, PlannedPort) and each.ready]:
        return min(served, key=lambda each: (each.parent_port_id is not None, each.port_id))
    if found:
        raise HostError(f"port {found[0].port_id} is not served; `doorstep trace` says why")
    raise InputError(trace.no_such_port(wanted).finding)


def _dial(
    settings: Settings, switch: Switch, report: Report, port: PlannedPort, arguments: argparse.Namespace
) -> socket.socket:
    """An address that names the port is also the one to connect to."""
    slots = [(slot_of(slot) or 0, address) for address, slot in port.slots.items()]
    named = [each for each in slots if each[1] == arguments.guest.strip().lower()]
    address = slot_to_dial(
        named or [each for each in slots if not (arguments.ipv6 and "." in each[1])], link_local_of(port.mac)
    )
    with netns.inside(report.namespace):
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, GATEWAY_DEVICE.encode())
    try:
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect((address, arguments.port))
    except ConnectionRefusedError:
        raise HostError(f"nothing listens on port {arguments.port} in the guest") from None
    except OSError:
        raise HostError(_why_silent(settings, switch, port, arguments.port, ":" in address)) from None
    connection.settimeout(None)
    return connection


def _why_silent(settings: Settings, switch: Switch, port: PlannedPort, number: int, is_ipv6: bool) -> str:
    try:
        Datapath(settings, switch, port, switch.interfaces.get(port.interface or ""), ("tcp", number), is_ipv6).into()
    except BrokenError as error:
        return f"{error.finding}; {error.remedy}"
    return "the guest does not answer; check its own firewall, and that it has a route to the metadata address"


def _send_input(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while piece := os.read(0, _PIECE_BYTES):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)


def _log(settings: Settings, line: str) -> None:
    syslog.openlog("doorstep", facility=syslog.LOG_AUTHPRIV)
    syslog.syslog(syslog.LOG_NOTICE, line)
    if settings.access_log:
        with open(ownership.open_log(settings.access_log), "w") as log:
            print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), line, file=log)
