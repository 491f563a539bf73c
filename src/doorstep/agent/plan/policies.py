"""Plan each port's metadata policy, and its keys for session tokens."""

import hmac
from collections.abc import Sequence

from msgspec import Struct

from doorstep.agent.snapshot import Port
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.guards import PortPolicy
from doorstep.common.model.policy import Overrides


class HostPolicy(Struct, frozen=True):
    """The host adds this to every port's policy."""

    overrides: Overrides
    # Tokens are issued under the first of these, and accepted under any.
    token_secrets: tuple[str, ...]
    audit: bool


def host_policy(settings: Settings, own_secret: str) -> HostPolicy:
    """All hosts have the shared secret, so a token under it survives a live migration.

    During a rotation tokens are issued under the coming secret, which outlasts the other.
    """
    return HostPolicy(
        settings.policy, tuple(each or own_secret for each in reversed(settings.nova.secrets)), settings.audit
    )


def port_policy(port: Port, host: HostPolicy, booted_at: int | None) -> PortPolicy:
    return PortPolicy(host.overrides, port.network_policy, port.policy, booted_at)


def token_keys(port: Port, secrets: Sequence[str]) -> tuple[str, ...]:
    # The project counts too, since a tenant can name another's instance on a port. Nova signs no text with a space.
    holder = f"token {port.project_id} {port.instance_id or f'port {port.port_id}'}".encode()
    return tuple(hmac.new(secret.encode(), holder, "sha256").hexdigest()[:32] for secret in secrets)
