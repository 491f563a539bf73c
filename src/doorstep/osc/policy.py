"""Define the commands under `openstack network metadata policy`. Each class's docstring is its help text."""

import argparse
from typing import Any

from osc_lib.command import command
from osc_lib.exceptions import CommandError

from doorstep.common.errors import InputError
from doorstep.common.model import policy, vm_policy
from doorstep.common.model.vm_policy import Layers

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
    """Show the metadata policy of a network, or of a port's VM: each key, who sets it, and why"""

    def get_parser(self, prog_name: str) -> Any:
        return _add_owner(super().get_parser(prog_name))

    def take_action(self, arguments: argparse.Namespace) -> Any:
        client, (kind, name) = self.app.client_manager.doorstep, _owner(arguments)
        owner = client.show(kind, name)
        if kind == "network":
            chosen = vm_policy.for_port((), (), Layers("", _overrides(owner)))
        else:
            nics = client.nics_beside(owner)
            networks = {each: client.show("network", each) for each in {port["network_id"] for port in nics}}
            theirs = {port["id"]: _choices(port, networks[port["network_id"]]) for port in nics}
            chosen = vm_policy.strictest(theirs[owner["id"]], theirs.items())
        # Only the host knows its own keys, and whether it enforces them. `doorstep trace` shows those.
        rows = [
            [key, *each] if each.setter != "default" else [key, None, "host", each.why] for key, each in chosen.items()
        ]
        return ["Key", "Value", "From", "Why"], rows


def _overrides(owner: dict[str, Any]) -> policy.Overrides:
    return policy.usable_overrides(_policy_of(owner), [])


def _choices(port: dict[str, Any], network: dict[str, Any]) -> vm_policy.Choices:
    is_foreign = network["project_id"] != port["project_id"]
    chosen = vm_policy.for_port((), (), Layers(port["id"], _overrides(network), _overrides(port), is_foreign))
    caveat = "it is another project's, so it counts only if the host's value is no stricter"
    return {
        key: each._replace(why=caveat) if is_foreign and each.setter == "network" else each
        for key, each in chosen.items()
    }
