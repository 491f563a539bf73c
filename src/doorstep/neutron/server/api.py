"""Define the API, under the names that Neutron looks for."""

from typing import Any

from neutron_lib import constants
from neutron_lib.api import converters

ALIAS = "external-service-channels"
NAME = "External service channels"
DESCRIPTION = "Services that guests reach on the metadata addresses, through Doorstep"
UPDATED_TIMESTAMP = "2026-12-25T00:00:00-00:00"
IS_SHIM_EXTENSION = False
IS_STANDARD_ATTR_EXTENSION = False

RESOURCE_NAME = "external_service_channel"
COLLECTION_NAME = "external_service_channels"
NETWORK_ATTRIBUTE = COLLECTION_NAME

# The fleet view is an extension of its own, so that a client can tell whether a server has it.
FLEET_ALIAS = "doorstep-fleet"
HOSTS, CHANNEL_STATES = "doorstep-hosts", "doorstep-channel-states"
HOST, CHANNEL_STATE = "doorstep_host", "doorstep_channel_state"

# Only admins see these keys of the channels file. Each has the value that means "not set".
# The channel model validates them, so they have no validators here.
PRIVATE_SETTINGS: dict[str, object] = {
    "backends": None,
    "proxy_protocol": False,
    "headers": {},
    "signing_key": None,
    "tls": False,
    "tls_ca": None,
    "tls_client_cert": None,
    "tls_server_name": None,
    "idle_timeout": None,
    "health_check_path": None,
    "health_check_port": None,
    "balance": None,
    "tls_alpn": None,
    "allow": None,
}
SETTINGS = {"description": "", "names": None, "last_port": None, "announce": False, **PRIVATE_SETTINGS}
SETTINGS |= {"direction": None, "callers": None}
ADMIN_ONLY = (*PRIVATE_SETTINGS, "projects", "project_id", "tenant_id")


def _as_list(given: object) -> object:
    """Terraform can send only strings, so IDs with commas between are taken too."""
    return given.replace(",", " ").split() if isinstance(given, str) else converters.convert_none_to_empty_list(given)


_WRITABLE = {"allow_post": True, "allow_put": True, "is_visible": True}
_SEARCHABLE = {"is_filter": True, "is_sort_key": True}
_FLAG = {**_WRITABLE, **_SEARCHABLE, "default": False, "convert_to": converters.convert_to_boolean}

RESOURCE_ATTRIBUTE_MAP: dict[str, dict[str, dict[str, Any]]] = {
    COLLECTION_NAME: {
        "id": {
            **_SEARCHABLE,
            "allow_post": False,
            "allow_put": False,
            "is_visible": True,
            "primary_key": True,
        },
        "project_id": {
            **_WRITABLE,
            "allow_put": False,
            "required_by_policy": True,
            "validate": {"type:string": 255},
        },
        "name": {**_WRITABLE, **_SEARCHABLE, "validate": {"type:string": None}},
        "protocol": {**_WRITABLE, **_SEARCHABLE},
        "port": {**_WRITABLE, **_SEARCHABLE, "default": None},
        **{key: {**_WRITABLE, "default": unset} for key, unset in SETTINGS.items()},
        "shared": dict(_FLAG),
        "projects": {**_WRITABLE, "default": [], "convert_to": converters.convert_none_to_empty_list},
        "is_default": dict(_FLAG),
        "mandatory": dict(_FLAG),
    },
    "networks": {
        NETWORK_ATTRIBUTE: {
            **_WRITABLE,
            "default": constants.ATTR_NOT_SPECIFIED,
            "convert_to": _as_list,
            "validate": {"type:uuid_list": None},
            "enforce_policy": True,
            "is_filter": True,
        },
    },
}
SUB_RESOURCE_ATTRIBUTE_MAP: dict[str, Any] = {}
ACTION_MAP: dict[str, Any] = {}
ACTION_STATUS: dict[str, Any] = {}
REQUIRED_EXTENSIONS: list[str] = []
OPTIONAL_EXTENSIONS: list[str] = []
