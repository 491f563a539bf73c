"""The report is what the agent tells `status`, `trace` and the metrics. It holds no secret or signature."""

import json
from typing import Any, Self

import msgspec
from msgspec import Struct, field

from doorstep.common.contracts.certificates import Certificate
from doorstep.common.contracts.devices import Attachment, BridgePort, MetadataPort
from doorstep.common.contracts.grants import grant_to, is_granted
from doorstep.common.contracts.guards import PortPolicy
from doorstep.common.contracts.identity import Identity
from doorstep.common.contracts.troubles import REMOTE, Code, Trouble


class FlowSummary(Struct, frozen=True):
    cookies: tuple[str, ...] = ()
    # The port has this many flows on br-doorstep, and this many on its own bridge.
    count: int = 0
    steering: int = 0


class PlannedPort(Identity, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag="planned"):
    """The agent serves this port, or will once `reason` has passed."""

    ready: bool
    reason: str | None = None
    interface: str | None
    mac: str
    addresses: tuple[str, ...]
    parent_port_id: str | None
    vlan: int | None
    subports: int
    # Each of the guest's addresses maps to its slot's.
    slots: dict[str, str]
    attachment: Attachment
    flows: FlowSummary
    bridge_port: BridgePort | None = None
    metadata_port: MetadataPort | None = None
    # Each of these says what part of the port's record is left out, and why.
    omissions: tuple[str, ...] = ()
    # On OVN, ovn-controller must take packets from these ports of the integration bridge.
    ovn_ofports: tuple[int, ...] = ()
    metadata_policy: PortPolicy = field(default_factory=PortPolicy)

    @property
    def is_own_nic(self) -> bool:
        return bool(self.confirmed_instance_id and self.interface and not self.parent_port_id)

    @property
    def held_by(self) -> str | None:
        return self.metadata_port.held_by if self.metadata_port else None


class SkippedPort(Struct, frozen=True, kw_only=True, tag_field="kind", tag="skipped"):
    port_id: str
    instance_id: str | None
    ready: bool = False
    reason: str
    interface: str | None


class Backend(Struct, frozen=True):
    address: str
    # This is the backend as the operator wrote it.
    name: str | None = None
    # This is None while nothing reports on the backend.
    up: bool | None = None
    detail: str = ""


class ChannelReport(Struct, frozen=True):
    name: str
    protocol: str
    port: int
    # This is "file" or "api".
    source: str
    listener: str
    backends: tuple[Backend, ...]
    # Its backends have these DNS names, whether or not they resolve.
    names: tuple[str, ...] = ()
    # Each opens it to every guest, or to a network and project that has a port here.
    grants: frozenset[str] = frozenset()
    last_port: int | None = None
    # Guests reach it by these names.
    served_names: tuple[str, ...] = ()
    announces: str = ""
    # Only an inbound channel has any.
    callers: tuple[str, ...] = ()

    def is_open_to(self, guest: Identity) -> bool:
        return is_granted(self.grants, self.listener, guest)


class Report(Struct, frozen=True, kw_only=True):
    version: str | None = None
    pid: int | None = None
    driver: str | None = None
    namespace: str = ""
    has_plan: bool = False
    in_sync: bool = False
    troubles: tuple[Trouble, ...] = ()
    ports: tuple[PlannedPort | SkippedPort, ...] = ()
    channels: tuple[ChannelReport, ...] = ()
    channels_file_sha256: str | None = None
    certificates: tuple[Certificate, ...] = ()

    @property
    def planned(self) -> list[PlannedPort]:
        return [port for port in self.ports if isinstance(port, PlannedPort)]

    @property
    def used_channels(self) -> list[ChannelReport]:
        """Return those that a local guest may use."""
        return [each for each in self.channels if each.grants] if self.planned else []

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raise ValueError for anything but a report."""
        try:
            document: Any = json.loads(data)
            _migrate(document)
            return msgspec.convert(document, cls)
        except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise ValueError(f"not a report: {error}") from None


def _migrate(document: Any) -> None:
    """Bring what an earlier release saved to today's form."""
    channels = {each["name"]: each for each in document.get("channels", ())}
    for port in document["ports"]:
        port.setdefault("kind", "planned" if "slots" in port else "skipped")
        for channel in map(channels.__getitem__, port.get("channels", ())):
            grant = grant_to(channel["listener"], f"{port['network_id']}/{port['project_id']}")
            channel.setdefault("grants", []).append(grant)
    document["troubles"] = [each for each in document.get("troubles", ()) if each["code"] in set(Code)]


class NetworkStatus(Struct, frozen=True):
    network_id: str
    attachment: str
    ports: int
    ready: int


class Status(Report, frozen=True, kw_only=True):
    """`doorstep status` shows this: the report, after it has been checked against the host."""

    nova: tuple[Backend, ...]
    networks: tuple[NetworkStatus, ...]
    healthy: bool

    @property
    def port_counts(self) -> dict[str, int]:
        ready, planned = sum(port.ready for port in self.ports), len(self.planned)
        return {"ready": ready, "pending": planned - ready, "skipped": len(self.ports) - planned}

    @property
    def is_locally_healthy(self) -> bool:
        """An agent that has never reached the Southbound database has no plan, through no fault of its own."""
        is_up_to_date = self.in_sync or (not self.has_plan and bool(self.troubles))
        return is_up_to_date and all(each.code in REMOTE for each in self.troubles)
