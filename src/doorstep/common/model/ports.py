"""The snapshot: all that a source knows about this host's guests at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from doorstep.common.contracts.records import SubportFacts
from doorstep.common.errors import InputError
from doorstep.common.model import text


@dataclass(frozen=True, slots=True)
class MetadataPort:
    """On OVN, guests reach Doorstep through their network's localport."""

    name: str
    mac: str
    # Another interface that carries its iface-id, left by the stock agent.
    held_by: str | None = None


@dataclass(frozen=True, slots=True)
class BridgePort:
    """Elsewhere, flows on the guest's own bridge pick its packets out by port number."""

    bridge: str
    ofport: int


@dataclass(frozen=True, slots=True)
class Trunk:
    trunk_id: str | None
    subports: tuple[SubportFacts, ...]


@dataclass(frozen=True, slots=True)
class Port:
    """A port that can be served. Every string in it has passed `model.text` or `ipaddress`."""

    port_id: str
    project_id: str
    network_id: str
    mac: str
    addresses: tuple[str, ...]
    way_in: MetadataPort | BridgePort
    # None on a subport.
    instance_id: str | None
    # The hypervisor, not just the tenant's device_id, says that the port is this instance's.
    vouched: bool = False
    interface: str | None = None
    mtu: int | None = None
    # Addresses that the guest may route through, and that nothing else answers ARP for.
    next_hops: tuple[str, ...] = ()
    api_channels: tuple[str, ...] = ()
    trunk: Trunk | None = None
    parent_port_id: str | None = None


@dataclass(frozen=True, slots=True)
class Skipped:
    """A local port that is not served. Its strings are unchecked: they are only for display."""

    port_id: str
    reason: str
    instance_id: str | None = None
    interface: str | None = None
    # Set where its metadata packets must be dropped lest they leave the host.
    bridge_port: BridgePort | None = None
    # The facts are on their way, so this is not worth a warning.
    waiting: bool = False


@dataclass(frozen=True, slots=True)
class Snapshot:
    ports: Mapping[str, Port | Skipped] = field(default_factory=dict)
    # The record under CHANNELS_KEY, as Neutron wrote it.
    api_channels: str | None = None
    # Of the networks of ports that are bound to this host but not plugged yet.
    awaited: frozenset[MetadataPort] = frozenset()


def checked_instance(device_id: str, vm_id: str | None) -> tuple[str, bool]:
    """The instance that a tenant's device_id names, and whether the hypervisor agrees."""
    if not device_id:
        raise InputError("the port has no device_id, so it belongs to no instance yet")
    if not text.is_uuid(device_id):
        raise InputError(f"device_id {text.shown(device_id)} is not a UUID")
    if vm_id and vm_id.lower() != device_id.lower():
        raise InputError(f"device_id {device_id} is not the VM on its interface, {text.shown(vm_id)}")
    return device_id.lower(), bool(vm_id)


def addresses_of(cidrs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cidr.partition("/")[0] for cidr in cidrs))
