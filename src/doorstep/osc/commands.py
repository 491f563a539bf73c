"""Define the commands under `openstack network channel`. Each class's docstring is its help text."""

import argparse
from typing import Any

from osc_lib.cli import format_columns
from osc_lib.command import command
from osc_lib.exceptions import CommandError

from doorstep.osc import options
from doorstep.osc.client import ChannelFields
from doorstep.osc.hosts import Lines

_FORMATS = {
    "backends": format_columns.ListColumn,
    "projects": format_columns.ListColumn,
    "headers": format_columns.DictColumn,
    **dict.fromkeys(("names", "allow", "tls_alpn", "callers"), format_columns.ListColumn),
}
_COLUMNS = {
    "id": "ID",
    "name": "Name",
    "protocol": "Protocol",
    "port": "Port",
    "names": "Names",
    "description": "Description",
}
_LONG_COLUMNS = {
    "shared": "Shared",
    "is_default": "Default",
    "mandatory": "Mandatory",
    "projects": "Projects",
    "backends": "Backends",
}


def _cell(channel: ChannelFields, field: str) -> Any:
    return (
        _FORMATS[field](channel[field]) if field in _FORMATS and channel.get(field) is not None else channel.get(field)
    )


def _details(channel: ChannelFields) -> tuple[list[str], list[Any]]:
    fields = sorted(channel.keys() - {"tenant_id"})
    return fields, [_cell(channel, field) for field in fields]


class Create(command.ShowOne):
    """Create a channel: a service that guests reach on the metadata addresses"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("name", metavar="<name>", help="Name of the new channel")
        options.add_shared_options(parser, required=True)
        return parser

    def take_action(self, arguments: argparse.Namespace) -> Any:
        manager = self.app.client_manager
        fields = options.plain_fields(arguments) | {
            "backends": arguments.backend,
            "headers": arguments.header or {},
            "projects": options.project_ids(manager, arguments.project, arguments.project_domain),
        }
        return _details(manager.doorstep.create(fields))


class Set(command.Command):
    """Change a channel. Backends, headers and projects are added; an empty value clears a setting"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("channel", metavar="<channel>", help="Channel to change (name or ID)")
        parser.add_argument("--name", metavar="<name>", help="New name")
        options.add_shared_options(parser, required=False)
        for kind in ("backend", "header", "project"):
            text = f"Drop the present {kind}s (with --{kind}, replace them)"
            parser.add_argument(f"--no-{kind}", action="store_true", help=text)
        parser.add_argument(
            "--withdraw",
            metavar="<project>",
            action="append",
            help="Withdraw the offer to this project, closing the channel on its networks (name or ID)",
        )
        return parser

    def take_action(self, arguments: argparse.Namespace) -> None:
        manager = self.app.client_manager
        channel = manager.doorstep.find(arguments.channel)
        fields = options.plain_fields(arguments)
        if arguments.backend or arguments.no_backend:
            kept = [] if arguments.no_backend else channel.get("backends", [])
            fields["backends"] = kept + (arguments.backend or [])
        if arguments.header or arguments.no_header:
            added = arguments.header or {}
            replaced = {name.lower() for name in added}
            kept = {} if arguments.no_header else channel.get("headers", {})
            fields["headers"] = {name: kept[name] for name in kept if name.lower() not in replaced} | added
        if arguments.project or arguments.no_project or arguments.withdraw:
            fields["projects"] = self._projects(channel, arguments)
        if fields:
            manager.doorstep.update(channel["id"], fields)

    def _projects(self, channel: ChannelFields, arguments: argparse.Namespace) -> list[str]:
        offered, withdrawn = (
            set(options.project_ids(self.app.client_manager, projects, arguments.project_domain))
            for projects in (arguments.project, arguments.withdraw)
        )
        present = set(channel.get("projects", ()))
        if withdrawn and (channel["shared"] if arguments.shared is None else arguments.shared):
            raise CommandError(f"Channel {channel['name']} is offered to all projects; add --no-share")
        if unknown := withdrawn - present:
            raise CommandError(f"Channel {channel['name']} has no offer to {', '.join(sorted(unknown))}")
        return sorted(((set() if arguments.no_project else present) | offered) - withdrawn)


class Delete(command.Command):
    """Delete channels that are open on no network"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("channel", metavar="<channel>", nargs="+", help="Channels to delete (name or ID)")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> None:
        client = self.app.client_manager.doorstep
        failures = []
        for name in arguments.channel:
            try:
                client.delete(client.find(name)["id"])
            except Exception as error:
                failures.append(f"Could not delete channel {name!r}: {error}")
        if failures:
            raise CommandError("\n".join(failures))


class List(command.Lister):
    """List the channels offered to this project; for an admin, all"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("--network", metavar="<network>", help="Only those open on it (name or ID)")
        parser.add_argument("--protocol", metavar="<protocol>", help="Only those with this protocol")
        parser.add_argument("--long", action="store_true", help="Also list offers and backends")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> Any:
        client = self.app.client_manager.doorstep
        channels = client.search(**({"protocol": arguments.protocol} if arguments.protocol else {}))
        if arguments.network:
            opened = client.open_on(arguments.network)
            channels = [channel for channel in channels if channel["id"] in opened]
        columns = _COLUMNS | (_LONG_COLUMNS if arguments.long else {})
        return list(columns.values()), [[_cell(channel, field) for field in columns] for channel in channels]


class Show(command.ShowOne):
    """Show a channel, the networks where it is open and, to an admin, how it stands on the hosts"""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("channel", metavar="<channel>", help="Channel to show (name or ID)")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> Any:
        client = self.app.client_manager.doorstep
        channel = client.find(arguments.channel)
        channel["networks"] = Lines(sorted(client.networks_with(channel["id"])))
        if state := client.channel_state(channel["id"]):
            channel |= {
                "hosts_in_force": state["in_force"],
                "hosts_pending": len(state["pending"]),
                "hosts_failing": len(state["failing"]),
                "host_reasons": Lines(
                    [f"{each['host']}: {each['reason']}" for each in state["failing"] + state["pending"]]
                ),
            }
        return _details(channel)


class _OnNetwork(command.Command):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("channel", metavar="<channel>", nargs="+", help="Channels (name or ID)")
        parser.add_argument("--network", metavar="<network>", required=True, help="Network (name or ID)")
        return parser

    def _channels(self, arguments: argparse.Namespace) -> dict[str, ChannelFields]:
        return {each["id"]: each for each in map(self.app.client_manager.doorstep.find, arguments.channel)}


class Enable(_OnNetwork):
    """Open channels to the guests of a network"""

    def take_action(self, arguments: argparse.Namespace) -> None:
        chosen = set(self._channels(arguments))
        self.app.client_manager.doorstep.change_open(arguments.network, lambda opened: opened | chosen)


class Disable(_OnNetwork):
    """Close channels on a network, and cut its guests' connections to them"""

    def take_action(self, arguments: argparse.Namespace) -> None:
        chosen = self._channels(arguments)
        if kept := [each["name"] for each in chosen.values() if each.get("mandatory")]:
            raise CommandError(f"Channel {kept[0]} is mandatory, so it cannot be closed")
        self.app.client_manager.doorstep.change_open(arguments.network, lambda opened: opened - set(chosen))
