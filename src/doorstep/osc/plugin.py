"""OpenStackClient finds the commands through this module. It imports it on every run, so it must stay light."""

from typing import Any

API_NAME = "doorstep"
API_VERSION_OPTION = "os_doorstep_api_version"
DEFAULT_API_VERSION = "1"


def make_client(manager: Any) -> Any:
    from doorstep.osc.client import Client

    return Client(manager.network)


def build_option_parser(parser: Any) -> Any:
    return parser
