"""Define the default policy. The offers, and no rule, decide which channels a tenant sees."""

from typing import Any

from oslo_policy import policy

from doorstep.neutron.server import api, policy_api

_ADMIN = "rule:admin_only"
_OWNER = f"{_ADMIN} or (role:member and project_id:%(project_id)s)"
_CHANNELS = f"/{api.ALIAS}"
_CHANNEL = f"{_CHANNELS}/{{id}}"
_HOSTS = f"/{api.HOSTS}"


def _rule(name: str, check: str, description: str, method: str, *paths: str) -> Any:
    operations = [{"method": method, "path": path} for path in paths]
    return policy.DocumentedRuleDefault(name, check, description, operations, scope_types=["project"])


def list_rules() -> list[Any]:
    channel, attribute = api.RESOURCE_NAME, api.NETWORK_ATTRIBUTE
    return [
        _rule(f"create_{channel}", _ADMIN, "Create a channel", "POST", _CHANNELS),
        _rule(f"update_{channel}", _ADMIN, "Change a channel or its offers", "PUT", _CHANNEL),
        _rule(f"delete_{channel}", _ADMIN, "Delete a channel", "DELETE", _CHANNEL),
        _rule(
            f"get_{channel}",
            f"{_ADMIN} or role:reader",
            "See the channels offered to one's project",
            *("GET", _CHANNELS, _CHANNEL),
        ),
        *(
            _rule(f"get_{channel}:{key}", _ADMIN, f"See a channel's {key}", "GET", _CHANNELS, _CHANNEL)
            for key in api.ADMIN_ONLY
        ),
        _rule(
            f"create_network:{attribute}",
            _OWNER,
            "Choose the channels of a new network",
            *("POST", "/networks"),
        ),
        _rule(
            f"update_network:{attribute}",
            _OWNER,
            "Open and close channels on a network",
            *("PUT", "/networks/{id}"),
        ),
        *(
            _rule(f"{action}_{owner}:{policy_api.ATTRIBUTE}", _OWNER, f"Set a {owner}'s metadata policy", method, path)
            for owner in ("network", "port")
            for action, method, path in (("create", "POST", f"/{owner}s"), ("update", "PUT", f"/{owner}s/{{id}}"))
        ),
        _rule(f"get_{api.HOST}", _ADMIN, "See Doorstep on each host", "GET", _HOSTS, f"{_HOSTS}/{{host}}"),
        _rule(
            f"get_{api.CHANNEL_STATE}",
            _ADMIN,
            "See on which hosts a channel is in force",
            *("GET", f"/{api.CHANNEL_STATES}/{{id}}"),
        ),
    ]
