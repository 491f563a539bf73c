"""The agent, the responder and the commands agree on these facts about the guards of a metadata policy."""

from enum import StrEnum

from msgspec import Struct, field

from doorstep.common.model.policy import Policy
from doorstep.common.model.vm_policy import Choice, policy_of

# A VM that was already running when it came, and of whose boot nothing is known, booted at this uptime.
LONG_AGO = -(10**9)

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
    IDENTITY = "identity"
    HOP_LIMIT = "hop_limit"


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
    """This is in force for a port. A key that nobody has asked to change is left out."""

    choices: dict[str, Choice] = field(default_factory=dict)
    # The boot window opened at this uptime of the host. It is None if the host sees no plug.
    booted_at: int | None = None

    @property
    def policy(self) -> Policy:
        return policy_of(self.choices)

    @property
    def window_end(self) -> int | None:
        return None if self.booted_at is None else self.booted_at + self.policy.boot_seconds
