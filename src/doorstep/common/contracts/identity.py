"""Say who a guest is, and how that is written for HAProxy, Nova and channel backends."""

import hmac
from enum import IntEnum, StrEnum
from typing import Any, Self

import msgspec
from msgspec import Struct

_MAX_PROXY_IDENTITY = 127


class Identity(Struct, frozen=True, kw_only=True):
    """The agent's ports, HAProxy's map, the responder's table and the report all extend this."""

    port_id: str
    # A subport has none, unless it takes its parent's.
    instance_id: str | None
    project_id: str
    network_id: str
    # The hypervisor, and not just the tenant's device_id, says that the port is this instance's.
    vouched: bool = False
    # Limits count the ports of one VM together, under this key. The planner sets it.
    share: str = ""

    @property
    def confirmed_instance_id(self) -> str:
        """Nova checks an instance against the port's project. A channel's backend cannot, so it is told only this."""
        return self.instance_id if self.instance_id and self.vouched else ""

    def identity_fields(self) -> dict[str, Any]:
        """Return the arguments that give another kind of identity the same values."""
        return {name: getattr(self, name) for name in Identity.__struct_fields__}

    def proxy_id(self) -> str:
        """Return the PROXY v2 unique ID. A part that does not fit is left empty, since a cut one could mislead."""
        instance_id = self.confirmed_instance_id
        for parts in ((instance_id, self.project_id), (instance_id, ""), ("", "")):
            if len(joined := ",".join((*parts, self.port_id))) <= _MAX_PROXY_IDENTITY:
                return joined
        return ",,"


class Route(StrEnum):
    """HAProxy sends a guest's requests for Nova's paths one of these ways."""

    DIRECT = "direct"
    WITH_TRUNKS = "trunks"
    NO_INSTANCE = "none"


class Field(IntEnum):
    """Each field of a MapEntry has this place in guests.map. New ones go at the end."""

    KEY = 1
    ROUTE = 2
    INSTANCE_ID = 3
    PROJECT_ID = 4
    SIGNATURE = 5
    ADDRESS = 6
    NETWORK_ID = 7
    PORT_ID = 8
    PROXY_IDENTITY = 9
    CONFIRMED_INSTANCE_ID = 10
    SHARE = 11
    SECOND_SIGNATURE = 12
    GUARDS = 13
    WINDOW_END = 14
    HOP_LIMIT = 15
    TOKEN_KEY = 16
    SECOND_TOKEN_KEY = 17
    OWN_NIC = 18


_FIELD_NAMES = [field.name.lower() for field in Field]


class MapEntry(Identity, frozen=True, kw_only=True):
    """HAProxy finds this in guests.map under a slot's address."""

    # The responder's table has the guest under this key.
    key: str
    route: Route
    signature: str
    # This is the guest's own address, for which the slot stands.
    address: str
    proxy_identity: str
    # This is set only while the shared secret is being rotated.
    second_signature: str = ""
    # `guards.PortPolicy` gives these three.
    guards: str = ""
    window_end: str = ""
    hop_limit: str = ""
    # HAProxy reads these as base64. The second is set only while the shared secret is being rotated.
    token_key: str = ""
    second_token_key: str = ""
    # This is "1" if the hypervisor vouches for the port, and it is no subport. Only then may it get an identity token.
    own_nic: str = ""

    def encode(self) -> str:
        return "|".join([getattr(self, name) or "" for name in _FIELD_NAMES])

    @classmethod
    def decode(cls, value: str) -> Self:
        fields = dict(zip(_FIELD_NAMES, value.split("|"), strict=False))
        derived = {
            "instance_id": fields.get("instance_id") or None,
            "vouched": bool(fields.get("confirmed_instance_id")),
        }
        return msgspec.convert(fields | derived, cls)


def signature(secret: str, instance_id: str) -> str:
    """Sign an instance ID as Nova expects."""
    return hmac.new(secret.encode(), instance_id.encode(), "sha256").hexdigest()
