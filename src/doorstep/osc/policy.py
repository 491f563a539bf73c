"""Define the commands under `openstack network metadata policy`. Each class's docstring is its help text."""

import argparse
from typing import Any

from osc_lib.command import command
from osc_lib.exceptions import CommandError

from doorstep.common.errors import InputError
from doorstep.common.model import policy

_ATTRIBUTE = "metadata_policy"


def _add_owner(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--network", metavar="<network>", help="Network (name or ID)")
    either.add_argument("--port", metavar="<port>", help="Port (name or ID), whose keys win over its network's")
    return parser


def _owner(arguments: argparse.Namespace) -> tuple[str, str]:
    return ("network", arguments.network) if arguments.port is None else ("port", arguments.port)


def _policy_of(owner: dict[str, Any]) -> dict[str, Any]:
    if _ATTRIBUTE not in owner:
        raise CommandError("This cloud has no metadata policies: Neutron lacks the doorstep service plugin")
    return dict(owner[_ATTRIBUTE])


class Set(command.Command):
    """Set keys of a network's or a port's metadata policy, and keep the others"""

    def get_parser(self, prog_name: str) -> Any:
        parser = _add_owner(super().get_parser(prog_name))
        parser.add_argument("keys", metavar="<key=value>", nargs="+", help=f"The keys are {', '.join(policy.KEYS)}")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> None:
        try:
            given = dict(policy.parse_assignments(arguments.keys))
        except InputError as error:
            raise CommandError(str(error)) from None
        self.app.client_manager.doorstep.change(*_owner(arguments), lambda old: {_ATTRIBUTE: _policy_of(old) | given})


class Unset(command.Command):
    """Remove keys from a network's or a port's metadata policy, so that they are inherited again"""

    def get_parser(self, prog_name: str) -> Any:
        parser = _add_owner(super().get_parser(prog_name))
        parser.add_argument("keys", metavar="<key>", nargs="*", help="Keys to remove")
        parser.add_argument("--all", action="store_true", help="Remove every key")
        return parser

    def take_action(self, arguments: argparse.Namespace) -> None:
        if bool(arguments.keys) == arguments.all:
            raise CommandError("Name the keys to remove, or give --all")
        try:
            kept = set() if arguments.all else set(policy.KEYS) - set(map(policy.parse_key, arguments.keys))
        except InputError as error:
            raise CommandError(str(error)) from None

        def without(old: dict[str, Any]) -> dict[str, Any]:
            return {_ATTRIBUTE: {key: value for key, value in _policy_of(old).items() if key in kept}}

        self.app.client_manager.doorstep.change(*_owner(arguments), without)


class Show(command.Lister):
    """Show a network's or a port's metadata policy, and who sets each key"""

    def get_parser(self, prog_name: str) -> Any:
        return _add_owner(super().get_parser(prog_name))

    def take_action(self, arguments: argparse.Namespace) -> Any:
        client, (kind, name) = self.app.client_manager.doorstep, _owner(arguments)
        owner = client.show(kind, name)
        layers = {"network": client.show("network", owner["network_id"])} if kind == "port" else {}
        # Only the host knows its own default.
        rows: dict[str, list[object]] = {key: [key, None, "host"] for key in policy.KEYS}
        for setter, each in (layers | {kind: owner}).items():
            rows |= {key: [key, value, setter] for key, value in _policy_of(each).items()}
        return ["Key", "Value", "From"], list(rows.values())
