"""Run `doorstep port add`, `remove` and `list`."""

import argparse
import contextlib
import ipaddress
from typing import Any

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import records
from doorstep.common.contracts.records import FACTS_KEY, READY_KEY, PortFacts
from doorstep.common.contracts.report import Report
from doorstep.common.errors import HostError, InputError
from doorstep.common.model import policy, text
from doorstep.common.model.switch import Interface, Switch
from doorstep.health import agent_report
from doorstep.hypervisor.ovsdb.database import edit_map, is_row
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory


def add(source: ConfigSource, arguments: argparse.Namespace) -> int:
    settings = source.load()
    local = LocalDatabase(settings.ovsdb)
    switch = local.connect()
    if (settings.driver or switch.default_driver) != "ovs":
        raise InputError("this host's driver is ovn, which takes its ports from OVN alone")
    interface = _ours_to_edit(switch, arguments.interface)
    encoded = records.encode_facts(_facts(interface, arguments))
    local.database.transact([edit_map("Port", is_row(interface.port_uuid), "external_ids", {FACTS_KEY: encoded})])

    def is_acknowledged() -> bool:
        now = (local.switch() or switch).interfaces.get(interface.name)
        return now is not None and now.acknowledgement == records.acknowledgement(encoded)

    if not arguments.wait:
        return 0
    directory = StateDirectory(settings.state_path)
    if agent_report.live(directory) is None:
        output.warn(f"{interface.name} is recorded, and will be served once the agent runs")
        return 0
    with contextlib.suppress(HostError):
        local.database.block_until(is_acknowledged, arguments.wait)
    # The acknowledgement comes just before the report, and for a skipped port too.
    report = agent_report.wait_for(directory, lambda each: _reason(each, interface.name) is None, 1)
    if report is None or not is_acknowledged():
        reason = _reason(agent_report.live(directory) or Report(), interface.name) or "see `doorstep status`"
        output.warn(f"{interface.name} is recorded, but not served yet: {reason}")
    return 0


def remove(source: ConfigSource, arguments: argparse.Namespace) -> int:
    settings = source.load()
    local = LocalDatabase(settings.ovsdb)
    interface = _ours_to_edit(local.connect(), arguments.interface)
    gone = dict.fromkeys((FACTS_KEY, READY_KEY))
    local.database.transact([edit_map("Port", is_row(interface.port_uuid), "external_ids", gone)])
    if not arguments.wait or interface.facts is None:
        return 0
    directory = StateDirectory(settings.state_path)

    def is_gone(report: Report) -> bool:
        return all(port.interface != interface.name for port in report.ports)

    if not (agent_report.live(directory) and agent_report.wait_for(directory, is_gone, arguments.wait)):
        output.warn(f"the record of {interface.name} is removed, but the agent has yet to act on that")
    return 0


def show(source: ConfigSource, arguments: argparse.Namespace) -> int:
    switch = LocalDatabase(source.load().ovsdb).connect()
    ports = [_listed(each) for _, each in sorted(switch.interfaces.items()) if each.facts is not None]
    if arguments.json:
        output.show_json({"ports": ports})
        return 0
    keys = ("interface", "bridge", "instance_id", "project_id", "network_id", "mac")
    output.show_table(
        ["INTERFACE", "BRIDGE", "INSTANCE", "PROJECT", "NETWORK", "MAC", "ADDRESSES", "FROM"],
        [
            [*map(port.get, keys), " ".join(port.get("cidrs", ())), port.get("origin") or port["error"]]
            for port in ports
        ],
    )
    return 0


def _ours_to_edit(switch: Switch, name: str) -> Interface:
    if name in switch.own_interfaces:
        raise InputError(f"{name} is one of Doorstep's own interfaces")
    if name not in switch.interfaces:
        hint = text.suggestion(name, switch.interfaces)
        raise InputError(f"no Open vSwitch bridge has an interface {text.shown(name)}{hint}")
    interface = switch.interfaces[name]
    if interface.facts is not None and _listed(interface).get("origin", "local") != "local":
        raise InputError(f"{name} is a port of Neutron's, whose agent keeps its record")
    return interface


def _facts(interface: Interface, arguments: argparse.Namespace) -> PortFacts:
    cidrs = records.parse_cidrs(each.strip() for value in arguments.ip for each in value.split(","))
    for cidr in cidrs:
        address = ipaddress.ip_interface(cidr).ip
        if address.is_unspecified or address.is_multicast or address.is_loopback:
            raise InputError(f"--ip {cidr} is not an address that a guest can have")
    try:
        gateways = tuple(str(ipaddress.IPv4Address(each)) for each in arguments.unused_gateway)
    except ValueError as error:
        raise InputError(f"--unused-gateway must be an IPv4 address: {error}") from None
    try:
        overrides = policy.parse_assignments(arguments.metadata_policy)
    except InputError as error:
        raise InputError(f"--metadata-policy: {error}") from None
    return PortFacts(
        port_id=text.identifier(interface.iface_id or interface.name, "the interface's iface-id or name,"),
        project_id=text.token(arguments.project, "--project"),
        network_id=text.identifier(arguments.network, "--network"),
        mac=text.mac(arguments.mac.replace("-", ":")),
        cidrs=cidrs,
        device_id=text.identifier(arguments.instance, "--instance"),
        origin="local",
        unused_gateways=gateways,
        policy=overrides,
    )


def _reason(report: Report, interface: str) -> str | None:
    """Return why the interface's port is not served, or None if it is."""
    return next((port.reason for port in report.ports if port.interface == interface), "see `doorstep status`")


def _listed(interface: Interface) -> dict[str, Any]:
    place = {"interface": interface.name, "bridge": interface.bridge}
    try:
        facts = records.decode_facts(interface.facts or "")
    except InputError as error:
        return {**place, "error": str(error)}
    keys = ("port_id", "project_id", "network_id", "mac", "cidrs", "unused_gateways", "origin")
    shown = {key: getattr(facts, key) for key in keys}
    return {**place, "instance_id": facts.device_id, **shown, "metadata_policy": dict(facts.policy)}
