"""Define the options that `create` and `set` share, and the API fields that they stand for."""

import argparse
import re
from typing import Any

from openstackclient.identity import common as identity
from osc_lib.cli import parseractions

from doorstep.common.model.channel_parser import PROTOCOLS

# Each field has its placeholder and its help. An empty value clears the field.
_VALUES = {
    "description": ("<text>", "Description, which tenants and guests see"),
    "signing_key": ("<file>", "Sign the guest's identity with this file of the hosts' secrets_dir"),
    "tls_ca": ("<file>", "Verify backends against this file of the hosts' secrets_dir"),
    "tls_client_cert": ("<file>", "Present this file of the hosts' secrets_dir to backends"),
    "tls_server_name": ("<name>", "Name that the backends' certificates must have"),
    "idle_timeout": ("<seconds>", "Close connections that are silent for this long"),
    "health_check_path": ("<path>", "Check backends with a GET of this path"),
    "health_check_port": ("<port>", "Check backends on this port"),
    "last_port": ("<port>", "Carry every port from --port to this one"),
    "direction": ("<out|in>", "With `in`, callers reach --port inside guests"),
    "balance": ("<way>", "Choose a backend by instance (the default), first, or connection"),
}
# Each of these fields is a list, with its option, placeholder and help. The option replaces the whole list.
_LISTS = {
    "names": ("serve-name", "<name>", "DNS name that guests reach the channel by, which may begin with '*.'"),
    "allow": ("allow", "<'METHOD /prefix'>", "Allow only such HTTP requests"),
    "callers": ("caller", "<name>", "DNS name in the certificate of a caller of an inbound channel"),
    "tls_alpn": ("tls-alpn", "<protocol>", "Protocol to offer to backends, such as h2"),
}
# Each field has its option, and what that does when it is on.
_FLAGS = {
    "proxy_protocol": ("proxy-protocol", "send backends a PROXY v2 header"),
    "tls": ("tls", "reach backends over TLS"),
    "shared": ("share", "offer the channel to all projects"),
    "is_default": ("default", "open the channel on new networks of the projects that it is offered to"),
    "mandatory": ("mandatory", "keep the channel open on every network of the projects that it is offered to"),
    "announce": ("announce", "tell guests to use the channel as their resolver, time server or KMS host"),
}
_PROJECT_ID = re.compile(r"[0-9a-f]{32}")


def add_shared_options(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--protocol", choices=PROTOCOLS, type=str.lower, required=required, help="Protocol")
    parser.add_argument("--port", metavar="<port>", type=int, help="Port on the metadata addresses")
    parser.add_argument(
        "--backend",
        metavar="<host:port>",
        action="append",
        help="Server behind the channel (repeat for several)",
    )
    parser.add_argument(
        "--header",
        metavar="<name=value>",
        action=parseractions.KeyValueAction,
        help="Header to add to HTTP requests (repeat for several)",
    )
    parser.add_argument(
        "--project",
        metavar="<project>",
        action="append",
        help="Offer the channel to this project (name or ID; repeat for several)",
    )
    parser.add_argument("--project-domain", metavar="<domain>", help="Domain of the named projects")
    for field, (placeholder, text) in _VALUES.items():
        parser.add_argument("--" + field.replace("_", "-"), metavar=placeholder, help=text)
    for field, (option, placeholder, text) in _LISTS.items():
        more = "(repeat for several; an empty value clears the list)"
        parser.add_argument(f"--{option}", dest=field, metavar=placeholder, action="append", help=f"{text} {more}")
    for field, (option, text) in _FLAGS.items():
        either = parser.add_mutually_exclusive_group()
        for prefix, value, verb in (("--", True, "Do"), ("--no-", False, "Do not")):
            either.add_argument(prefix + option, dest=field, action="store_const", const=value, help=f"{verb} {text}")


def plain_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the given fields, apart from the backends, projects and headers."""
    lists = {field: [*filter(None, items)] or None for field in _LISTS if (items := getattr(arguments, field))}
    given = {field: getattr(arguments, field) for field in ("name", "protocol", "port", *_VALUES, *_FLAGS)}
    return lists | {
        field: None if value == "" and field in _VALUES else value
        for field, value in given.items()
        if value is not None
    }


def project_ids(manager: Any, projects: list[str] | None, domain: str | None) -> list[str]:
    # An ID needs no look-up, which also lets an offer to a deleted project be withdrawn.
    return [
        project if _PROJECT_ID.fullmatch(project) else identity.find_project(manager.identity, project, domain).id
        for project in projects or ()
    ]
