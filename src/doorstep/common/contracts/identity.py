"""Say who a guest is, and how that is written for HAProxy, Nova and channel backends."""

import hmac
from enum import StrEnum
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
    # This stands for the networks of the VM's other NICs, whose channels the port has too. The planner sets it.
    other_networks: str = ""

    @property
    def audience(self) -> str:
        return f"{self.network_id}{self.other_networks}/{self.project_id}"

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
    """This says which of a guest's requests may take the short way to Nova."""

    DIRECT = "direct"
    # All but the documents that list its trunks, or name its KMS host, may.
    WITH_TRUNKS = "trunks"
    RESPONDER = "responder"


# The fields of a MapEntry have these places in the map.
MAP_FIELDS = (
    *("route", "instance_id", "project_id", "signature", "key", "share"),
    *("address", "network_id", "port_id", "proxy_identity", "confirmed_instance_id", "audience"),
)


class MapEntry(Identity, frozen=True, kw_only=True):
    """HAProxy finds this in its map under a slot's address."""

    # The responder's table has the guest under this key.
    key: str
    route: Route
    signature: str
    # This is the guest's own address, for which the slot stands.
    address: str
    proxy_identity: str

    def encode(self) -> str:
        return "|".join([getattr(self, name) or "" for name in MAP_FIELDS])

    @classmethod
    def decode(cls, value: str) -> Self:
        fields = dict(zip(MAP_FIELDS, value.split("|"), strict=True))
        derived = {"instance_id": fields["instance_id"] or None, "vouched": bool(fields["confirmed_instance_id"])}
        return msgspec.convert(fields | derived, cls)


def nova_headers(instance_id: str, project_id: str) -> dict[str, str]:
    return {"X-Instance-ID": instance_id, "X-Tenant-ID": project_id}


def signature(secret: str, instance_id: str) -> str:
    """Sign an instance ID as Nova expects."""
    return hmac.new(secret.encode(), instance_id.encode(), "sha256").hexdigest()
