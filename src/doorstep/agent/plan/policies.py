"""Plan each VM's metadata policy, and its keys for session tokens."""

import hmac
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from doorstep.agent.snapshot import Port, VmNic
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.guards import PortPolicy
from doorstep.common.model import vm_policy
from doorstep.common.model.policy import Overrides
from doorstep.common.model.vm_policy import Layers


class HostPolicy(Struct, frozen=True):
    """The host adds this to every port's policy."""

    overrides: Overrides
    enforced: tuple[str, ...]
    # Tokens are issued under the first of these, and accepted under any.
    token_secrets: tuple[str, ...]
    audit: bool


def host_policy(settings: Settings, own_secret: str) -> HostPolicy:
    """All hosts have the shared secret, so a token under it survives a live migration.

    During a rotation tokens are issued under the coming secret, which outlasts the other.
    """
    secrets = tuple(each or own_secret for each in reversed(settings.nova.secrets))
    return HostPolicy(settings.policy, settings.enforced, secrets, settings.audit)


def layers_by_vm(nics: Iterable[VmNic | None]) -> dict[str, tuple[Layers, ...]]:
    """A NIC counts even while it is not served, since another project can bring that about."""
    found: dict[str, tuple[Layers, ...]] = defaultdict(tuple)
    for nic in filter(None, nics):
        found[nic.vm] += (nic.layers,)
    return found


def port_policy(port: Port, host: HostPolicy, nics: Sequence[Layers], booted_at: int | None) -> PortPolicy:
    """`nics` are those of the VM whose identity the port has. A subport can only tighten what they say."""
    theirs = {each.port_id: vm_policy.for_port(host.overrides, host.enforced, each) for each in sorted(nics)}
    own = vm_policy.for_port(host.overrides, host.enforced, port.layers)
    if parent := theirs.get(port.parent_port_id or ""):
        own = vm_policy.strictest(parent, [(port.port_id, vm_policy.by_owners(own))])
    chosen = vm_policy.strictest(own, theirs.items())
    return PortPolicy({key: each for key, each in chosen.items() if each.setter != "default" or each.why}, booted_at)


def token_keys(port: Port, secrets: Sequence[str]) -> tuple[str, ...]:
    # The project counts too, since a tenant can name another's instance on a port. Nova signs no text with a space.
    holder = f"token {port.project_id} {port.instance_id or f'port {port.port_id}'}".encode()
    return tuple(hmac.new(secret.encode(), holder, "sha256").hexdigest()[:32] for secret in secrets)
