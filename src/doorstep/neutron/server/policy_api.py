"""Define the attribute `metadata_policy` of networks and ports, under the names that Neutron looks for."""

from typing import Any

from neutron_lib import constants

from doorstep.common.errors import InputError
from doorstep.common.model import policy
from doorstep.neutron.server import refusals

ALIAS = "doorstep-metadata-policy"
NAME = "Doorstep metadata policy"
DESCRIPTION = "Guards that stand before the metadata of a network's or a port's guests"
UPDATED_TIMESTAMP = "2026-12-25T00:00:00-00:00"
IS_SHIM_EXTENSION = False
IS_STANDARD_ATTR_EXTENSION = False

ATTRIBUTE = "metadata_policy"


def _checked(given: object) -> dict[str, policy.Value]:
    """Terraform can send only strings, so KEY=VALUE with commas between is taken too."""
    try:
        if isinstance(given, str):
            return dict(policy.parse_assignments([given]))
        return dict(policy.parse_overrides({} if given is None else given))
    except InputError as error:
        raise refusals.InvalidPolicy(cause=error) from None


RESOURCE_ATTRIBUTE_MAP: dict[str, dict[str, dict[str, Any]]] = {
    collection: {
        ATTRIBUTE: {
            "allow_post": True,
            "allow_put": True,
            "is_visible": True,
            "default": constants.ATTR_NOT_SPECIFIED,
            "convert_to": _checked,
            "enforce_policy": True,
        },
    }
    for collection in ("networks", "ports")
}
SUB_RESOURCE_ATTRIBUTE_MAP: dict[str, Any] = {}
ACTION_MAP: dict[str, Any] = {}
ACTION_STATUS: dict[str, Any] = {}
REQUIRED_EXTENSIONS: list[str] = []
OPTIONAL_EXTENSIONS: list[str] = []
