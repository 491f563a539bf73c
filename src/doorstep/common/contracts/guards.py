"""The agent, the responder and the commands agree on these facts about the guards of a metadata policy."""

from enum import StrEnum

from msgspec import Struct

from doorstep.common.model.policy import KEYS, Overrides, Policy, Value, combined

TOKEN_HEADER = "X-aws-ec2-metadata-token"
TTL_HEADER = f"{TOKEN_HEADER}-ttl-seconds"
PROXY_HEADERS = ("x-forwarded-for", "forwarded", "via")
# The responder needs these of a guest's headers, beyond those for Nova.
HEADERS = ("host", "metadata", *PROXY_HEADERS, TOKEN_HEADER.lower(), TTL_HEADER.lower())


class Guard(StrEnum):
    """These refuse a request, the first that applies. Each has the name of its key in a policy."""

    ENABLED = "enabled"
    REFUSE_PROXIED = "refuse_proxied"
    TOKENS = "tokens"
    USER_DATA = "user_data"


class Setting(StrEnum):
    """Each is a way to turn a guard on. The access log and the metrics spell it like this."""

    DISABLED = "enabled:false"
    REFUSE_PROXIED = "refuse_proxied"
    TOKENS_REQUIRED = "tokens:required"
    TOKENS_AFTER_BOOT = "tokens:after_boot"
    USER_DATA_BOOT = "user_data:boot"
    HOP_LIMIT = "hop_limit"

    @property
    def guard(self) -> str:
        return self.partition(":")[0]


# The other would stop every request, which is not worth a count.
AUDITED = tuple(each for each in Setting if each != Setting.DISABLED)


def settings_of(policy: Policy) -> list[Setting]:
    is_on = {
        Setting.DISABLED: not policy.enabled,
        Setting.REFUSE_PROXIED: policy.refuse_proxied,
        Setting.TOKENS_REQUIRED: policy.tokens == "required",
        Setting.TOKENS_AFTER_BOOT: policy.tokens == "after_boot",
        Setting.USER_DATA_BOOT: policy.user_data == "boot",
        Setting.HOP_LIMIT: policy.hop_limit > 0,
    }
    return [each for each in Setting if is_on[each]]


class PortPolicy(Struct, frozen=True, omit_defaults=True):
    """A port's policy is made of these layers."""

    host: Overrides = ()
    network: Overrides = ()
    port: Overrides = ()
    # The boot window opened at this Unix time. It is 0 after a live migration, and None if the host sees no plug.
    booted_at: int | None = None

    @property
    def policy(self) -> Policy:
        return combined(self.host, self.network, self.port)

    @property
    def window_end(self) -> int | None:
        return self.booted_at and self.booted_at + self.policy.boot_seconds

    def origins(self) -> dict[str, tuple[Value, str]]:
        """Return each key's value, and who set it."""
        layers = ("host", self.host), ("network", self.network), ("port", self.port)
        setters, policy = {key: name for name, layer in layers for key, _ in layer}, self.policy
        return {key: (getattr(policy, key), setters.get(key, "default")) for key in KEYS}
