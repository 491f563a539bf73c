"""Define the commands under `openstack network doorstep host`. Each class's docstring is its help text."""

import argparse
from typing import Any

from osc_lib.cli import format_columns
from osc_lib.command import command

from doorstep.common.contracts.host_record import PORT_STATES

_STATES = ("healthy", "unhealthy", "stopped", "unreported", "unreadable")


class List(command.Lister):
    """List the hosts, with the version and health of Doorstep on each"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("--state", choices=_STATES, action="append", help="Only those in this state (repeatable)")
        parser.add_argument("--behind", action="store_true", help="Only those that may lack a change to the channels")
        parser.add_argument("--no-policy", action="store_true", help="Only those that enforce no metadata policy")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> Any:
        rows = [
            [
                *(host[field] for field in ("host", "version", "state", "channels")),
                *((host["ports"] or {}).get(state) for state in PORT_STATES),
                format_columns.ListColumn([each["code"] for each in host["troubles"]]),
                host["metadata_policy"],
            ]
            for host in self.app.client_manager.doorstep.hosts()
            if host["state"] in (arguments.state or [host["state"]])
            if not arguments.behind or host["channels"] in ("behind", "unknown")
            if not arguments.no_policy or host["metadata_policy"] != "enforced"
        ]
        return ["Host", "Version", "State", "Channels", *map(str.title, PORT_STATES), "Troubles", "Policy"], rows


class Show(command.ShowOne):
    """Show Doorstep on one host, with the cause of each trouble"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("host", metavar="<host>", help="Host, as the list names it")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> Any:
        host = self.app.client_manager.doorstep.host(arguments.host)
        host["troubles"] = Lines([f"{each['code']}: {each['message']}" for each in host["troubles"]])
        host["ports"] = format_columns.DictColumn(host["ports"] or {})
        return sorted(host), [host[field] for field in sorted(host)]


class Lines(format_columns.ListColumn):
    """A table shows each item of this list on a line of its own."""

    def human_readable(self) -> str:
        return "\n".join(self._value)
