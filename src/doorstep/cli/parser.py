"""Define the command line and its help."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from doorstep import __version__

_OVERVIEW = """\
Doorstep answers guests at 169.254.169.254 and fe80::a9fe:a9fe from their own hypervisor.
It reads the stock metadata agent's configuration file unchanged."""
_FIRST_STEPS = """\
first steps:
  doorstep check --config-file FILE    is this file usable?
  doorstep agent --config-file FILE    serve this host's guests
  doorstep status --config-file FILE   are they served?
  doorstep trace 10.0.0.5 --config-file FILE
                                       why is this one not?

Without --config-file, /etc/doorstep/doorstep.conf and doorstep.conf.d/*.conf
are read. Each command has its own --help."""


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="doorstep",
        description=_OVERVIEW,
        epilog=_FIRST_STEPS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"doorstep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    _add_serving(commands)
    _add_issuer(commands)
    _add_diagnosis(commands)
    _add_cutover(commands)
    _add_ports(commands)
    _add_passwords(commands)
    return parser


def _command(
    commands: Any, name: str, handler: str, summary: str, details: str, *examples: str, needs_root: bool = True
) -> argparse.ArgumentParser:
    """`handler` is MODULE.FUNCTION in this package."""
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}. {details}", 79),
        epilog="\n  ".join(["examples:", *examples]) if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    options = command.add_argument_group("configuration (default: /etc/doorstep/doorstep.conf and doorstep.conf.d)")
    repeatable: dict[str, Any] = {"action": "append", "default": [], "type": Path}
    options.add_argument("--config-file", metavar="FILE", help="repeatable; later files win", **repeatable)
    options.add_argument("--config-dir", metavar="DIR", help="read its *.conf files, after the others", **repeatable)
    command.set_defaults(handler=handler, needs_root=needs_root)
    return command


def _add_serving(commands: Any) -> None:
    _command(
        commands,
        "agent",
        "agent.run",
        "serve this host's guests, in the foreground",
        "It starts HAProxy and the responder, or adopts them. On SIGTERM it exits and leaves guests served; "
        "`doorstep cleanup` removes everything. Edits to the options and the channels file apply by themselves.",
        "doorstep agent --config-file /etc/neutron/neutron_ovn_metadata_agent.ini",
    )
    for name, what in (("proxy", "HAProxy"), ("responder", "the responder")):
        service = _command(
            commands,
            name,
            f"services.{name}",
            f"run {what} as a service of its own",
            "For `manage_services = false`. It waits for the agent's files, then runs in the foreground. "
            "Have the service manager restart it whenever it exits, with any status.",
        )
        if name == "proxy":
            service.add_argument("--stop", action="store_true", help="stop the running one, and reset no request")


def _add_issuer(commands: Any) -> None:
    issuer = _command(
        commands,
        "issuer",
        "issuer.run",
        "sign guests' identity tokens, in the foreground",
        "It runs away from the hypervisors, needs no root, and reads the sections [issuer], [neutron] and [nova]. "
        "It needs the extra `issuer`. Edits to its keys, certificates and denied hosts apply by themselves.",
        "doorstep issuer --config-file /etc/doorstep/issuer.conf",
        needs_root=False,
    )
    instead = issuer.add_mutually_exclusive_group()
    instead.add_argument(
        "--check", action="store_true", help="only examine the options, files, accounts and other issuers"
    )
    issuer.add_argument("--offline", action="store_true", help="with --check: ask no other machine")
    instead.add_argument(
        "--rotate",
        type=_seconds,
        nargs="?",
        const=86400,
        metavar="SECONDS",
        help="only add a key, which is published at once and signs after this long (default: a day)",
    )


def _tcp_port(value: str) -> int:
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= 65535):
        raise argparse.ArgumentTypeError("must be a number from 1 to 65535")
    return int(value)


def _add_diagnosis(commands: Any) -> None:
    status = _command(
        commands,
        "status",
        "status.run",
        "show what is served, and what is wrong",
        "It checks the switch's flows, HAProxy, the responder, the backends and Nova's answers as they are now. "
        "The exit status is 0 when the host is healthy. A port that is skipped for a fault of its own is shown "
        "with its reason, and leaves the host healthy.",
    )
    status.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    status.add_argument(
        "--local", action="store_true", help="count only this host's own faults, as a container's health check should"
    )
    connect = _command(
        commands,
        "connect",
        "connect.run",
        "join standard input and output to a TCP port inside a local guest",
        "The guest sees the connection come from the metadata address. It is logged to syslog and the access log.",
        "ssh -o ProxyCommand='doorstep connect %h %p' debian@INSTANCE_UUID",
    )
    connect.add_argument("guest", metavar="PORT|INSTANCE|IP", help="an ID, a fixed address, a MAC or an interface")
    connect.add_argument("port", metavar="TCP_PORT", type=_tcp_port, help="the port inside the guest")
    connect.add_argument("-6", dest="ipv6", action="store_true", help="use IPv6, though the guest has IPv4 too")
    trace = _command(
        commands,
        "trace",
        "trace.run",
        "follow one guest to Nova, and name the step that is broken",
        "It sends no packet as the guest: the switch says what it would do with one, and Nova is asked for a "
        "listing in the guest's name. The exit status is 0 when every step works.",
        "doorstep trace 10.0.0.5",
        "doorstep trace INSTANCE_UUID --channel licence",
    )
    trace.add_argument("guest", metavar="PORT|INSTANCE|IP", help="an ID, a fixed address, a MAC or an interface")
    trace.add_argument("--channel", metavar="NAME", help="follow the way to this channel's backends instead")
    trace.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    _command(
        commands,
        "check",
        "check.run",
        "validate the options and the files that they name, offline",
        "It covers the channels file, secrets, certificates and metadata_dir, and lists the stock agent's options "
        "that have no effect here, and the versions of the programs that Doorstep needs. The exit status is 0 when "
        "nothing is wrong. A program that is missing or too old is wrong only on a host with Open vSwitch.",
        "doorstep check --config-file /etc/neutron/metadata_agent.ini",
        needs_root=False,
    )
    _command(
        commands,
        "sample-config",
        "sample_config.run",
        "print a configuration file with every option and its default",
        "All of it is commented out.",
        "doorstep sample-config > /etc/doorstep/doorstep.conf",
        needs_root=False,
    )


def _add_cutover(commands: Any) -> None:
    rehearse = _command(
        commands,
        "rehearse",
        "rehearsal.command.run",
        "say whether Doorstep would serve each guest here, and change nothing",
        "It runs beside the stock agent or Doorstep's, and asks Nova once for each instance without fetching its "
        "data. The exit status is 1 if a port would lose its metadata, or Nova does not answer as it should.",
        "doorstep rehearse --config-file /etc/neutron/neutron_ovn_metadata_agent.ini",
    )
    rehearse.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    takeover = _command(
        commands,
        "takeover",
        "moves.takeover",
        "move this host's guests from Neutron's OVN metadata agent to Doorstep",
        "It rehearses first, and refuses to lose a guest. The stock agent serves until Doorstep is ready. Then its "
        "interfaces are detached, all at once, and put back if Doorstep does not serve. Last, it is stopped.",
        "doorstep takeover --dry-run",
        "doorstep takeover --start 'systemctl enable --now doorstep-agent' \\",
        "                  --stop 'systemctl disable --now neutron-ovn-metadata-agent'",
    )
    takeover.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")
    takeover.add_argument("--start", metavar="COMMAND", help="starts Doorstep's agent; needed unless it is running")
    takeover.add_argument("--stop", metavar="COMMAND", help="stops the stock agent for good; needed if it is running")
    takeover.add_argument("--allow-loss", action="store_true", help="go on though ports would lose their metadata")
    rollback = _command(
        commands,
        "rollback",
        "moves.rollback",
        "hand this host's guests back to Neutron's metadata agent, and remove Doorstep",
        "Doorstep serves each network until the stock agent has attached to it. Then all is removed, as by `cleanup`.",
        "doorstep rollback --start 'systemctl enable --now neutron-ovn-metadata-agent' \\",
        "                  --stop 'systemctl disable --now doorstep-agent'",
    )
    rollback.add_argument("--start", metavar="COMMAND", help="starts the stock agent; needed unless it is running")
    rollback.add_argument("--stop", metavar="COMMAND", help="stops Doorstep's services for good")
    for move in (takeover, rollback):
        move.add_argument("--wait", type=_seconds, default=60, metavar="SECONDS", help="for each step (default: 60)")
    _command(
        commands,
        "cleanup",
        "moves.cleanup",
        "stop and remove all that Doorstep made on this host",
        "That is its processes, flows, bridge, interfaces, namespace and state, and the ports of `port add`. "
        "Neutron's liveness keys are put back. Disable Doorstep's services first, or they will build it all again. "
        "It is safe to run twice.",
    )


def _add_ports(commands: Any) -> None:
    summary = "manage the guests of a plain Open vSwitch host"
    port = commands.add_parser("port", help=summary, description="Guests of a host that has no Neutron.")
    actions = port.add_subparsers(required=True, metavar="ACTION", title="actions")
    add = _command(
        actions,
        "add",
        "port.add",
        "serve the guest on an interface",
        "The interface must be on an Open vSwitch bridge. The record is kept on its port there, and goes with it. "
        "Adding again replaces the record.",
        "doorstep port add vnet0 --instance web1 --project lab --network lan \\",
        "                        --mac 52:54:00:12:34:56 --ip 192.0.2.10/24",
    )
    add.add_argument("interface", metavar="IFACE")
    add.add_argument("--instance", required=True, metavar="ID", help="with metadata_dir, the name of its folder")
    add.add_argument("--project", required=True, metavar="ID", help="any name; channels are granted by it")
    add.add_argument("--network", required=True, metavar="ID", help="any name; channels are granted by it")
    add.add_argument("--mac", required=True, help="the guest's own, not the interface's")
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add.add_argument("--ip", required=True, metavar="CIDR", help="the guest's addresses; repeatable", **several)
    add.add_argument(
        "--unused-gateway",
        metavar="IP",
        help="a gateway of the guest's that nothing holds, for which Doorstep is to answer ARP",
        **several,
    )
    add.add_argument(
        "--metadata-policy",
        metavar="KEY=VALUE",
        help="overrides that key of [metadata_policy] for this port; repeatable",
        **several,
    )
    remove = _command(actions, "remove", "port.remove", "stop serving an interface", "It stays on its bridge.")
    remove.add_argument("interface", metavar="IFACE")
    for each in (add, remove):
        each.add_argument(
            "--wait", type=_seconds, default=10, metavar="SECONDS", help="for a running agent to act (default: 10)"
        )
    listing = _command(actions, "list", "port.show", "list the recorded ports", "Neutron's are included.")
    listing.add_argument("--json", action="store_true", help="print one JSON object, for programs")


def _add_passwords(commands: Any) -> None:
    summary = "read or clear the password that a guest of metadata_dir has posted"
    password = commands.add_parser("password", help=summary, description="Passwords that cloudbase-init has posted.")
    actions = password.add_subparsers(required=True, metavar="ACTION", title="actions")
    show = _command(
        actions,
        "show",
        "password.show",
        "print an instance's password, as its guest encrypted it",
        "The exit status is 1 if it has posted none.",
        "doorstep password show win1 | base64 -d | openssl pkeyutl -decrypt -inkey KEY.pem",
    )
    clear = _command(actions, "clear", "password.clear", "forget an instance's password", "It may then post another.")
    for each in (show, clear):
        each.add_argument("instance", metavar="INSTANCE", help="the name of its folder in metadata_dir")


def _seconds(value: str) -> float:
    try:
        if 0 <= float(value) <= 86400:
            return float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a number of seconds from 0 to 86400")
