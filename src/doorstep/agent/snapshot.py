"""The sources give the planner this host's ports at one moment, and what the host has to serve them."""

from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter

from msgspec import Struct, field

from doorstep.common.config.settings import Settings
from doorstep.common.contracts.devices import BridgePort, MetadataPort
from doorstep.common.contracts.identity import Identity
from doorstep.common.contracts.records import SubportFacts
from doorstep.common.contracts.troubles import Code
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channels import Channel, Credentials, Endpoint
from doorstep.common.model.vm_policy import Layers

# Each pair is a backend as it was written, and one of its addresses.
Servers = tuple[tuple[Endpoint, Endpoint], ...]


class Trunk(Struct, frozen=True):
    trunk_id: str | None
    subports: tuple[SubportFacts, ...]


class TrunkParent(Struct, frozen=True):
    """A VM is told of this trunk, whether or not the parent itself is served."""

    port_id: str
    instance_id: str
    project_id: str
    vouched: bool
    mac: str | None
    trunk: Trunk


class VmNic(Struct, frozen=True):
    """A VM's policy and its boot window follow from its NICs, whether or not they are served."""

    project_id: str
    instance_id: str
    layers: Layers
    # The VM is plugged with this interface, which on a trunk need not be the port's.
    tap: str | None = None
    # The port is coming by live migration.
    arriving: bool = False

    @property
    def port_id(self) -> str:
        return self.layers.port_id

    @property
    def vm(self) -> str:
        return vm_key(self.project_id, self.instance_id)


class Port(Identity, frozen=True, kw_only=True):
    """This port can be served. Every string in it has passed `model.text` or `ipaddress`."""

    mac: str
    addresses: tuple[str, ...]
    ingress: MetadataPort | BridgePort
    interface: str | None = None
    mtu: int | None = None
    # The guest may route through these addresses, and nothing else answers ARP for them.
    next_hops: tuple[str, ...] = ()
    api_channels: tuple[str, ...] = ()
    trunk: Trunk | None = None
    parent_port_id: str | None = None
    # Each of these says what part of the port's record is left out, and why.
    omissions: tuple[str, ...] = ()
    layers: Layers = Layers("")
    # A subport has none.
    nic: VmNic | None = None

    @property
    def as_parent(self) -> TrunkParent | None:
        if self.trunk is None or self.instance_id is None:
            return None
        return TrunkParent(self.port_id, self.instance_id, self.project_id, self.vouched, self.mac, self.trunk)

    @property
    def rests_on_southbound(self) -> bool:
        """It has an instance's identity but no interface here, so nothing local would show that it has passed on."""
        return self.interface is None and self.instance_id is not None

    @property
    def bridge_port(self) -> BridgePort | None:
        return self.ingress if isinstance(self.ingress, BridgePort) else None

    def skipped(self, reason: str) -> "Skipped":
        as_parent = self.as_parent if self.vouched else None
        known = self.instance_id, self.interface, self.bridge_port
        return Skipped(self.port_id, reason, *known, as_parent=as_parent, nic=self.nic)


class Skipped(Struct, frozen=True):
    """This local port is not served. Its own strings are unchecked, and only for display."""

    port_id: str
    reason: str
    instance_id: str | None = None
    interface: str | None = None
    # This is set where the port's metadata packets must be dropped, lest they leave the host.
    bridge_port: BridgePort | None = None
    # The port's facts are on their way, so it is not worth a warning.
    waiting: bool = False
    # This is set only if the hypervisor vouches for the port, and its strings are checked.
    as_parent: TrunkParent | None = None
    # The cause lies with the cloud and not with the port, so the host has this trouble if it lasts.
    fault: Code | None = None
    nic: VmNic | None = None

    @property
    def is_inert(self) -> bool:
        """Say whether the rest of the host's plan is the same without this port."""
        return self.bridge_port is None and self.as_parent is None and self.nic is None


class Remembered(Struct, frozen=True):
    """The agent keeps this itself, since no source has it."""

    # Each VM maps to the host's uptime when its boot window opened.
    boots: Mapping[str, int] = field(default_factory=dict)
    # These store those times, each in the row of an interface, by its name.
    records: Mapping[str, str] = field(default_factory=dict)
    # This stands in for the shared secret on a host that has none.
    token_secret: str = ""


class Snapshot(Struct, frozen=True):
    ports: Mapping[str, Port | Skipped] = field(default_factory=dict)
    # This is the record under CHANNELS_KEY, as Neutron wrote it.
    api_channels: str | None = None
    # These belong to the networks of ports that are bound to this host but not plugged yet.
    awaited: frozenset[MetadataPort] = frozenset()
    # The Southbound database has been away for some seconds.
    is_stale: bool = False
    # Each of these ports is coming by live migration, and its VM booted at this Unix time or later.
    carried: Mapping[str, int] = field(default_factory=dict)
    # The loop adds these to what a source gives. The second has the listeners with no backend that is up.
    remembered: Remembered = field(default_factory=Remembered)
    down: frozenset[str] = frozenset()


class Listener(Struct, frozen=True):
    """This host serves a channel like this."""

    channel: Channel
    from_api: bool
    credentials: Credentials
    servers: Servers

    @property
    def name(self) -> str:
        """The name changes when the channel becomes another, so that no grant carries over."""
        channel = self.channel
        kind = "in" if channel.is_inbound else channel.protocol
        return f"{kind}_{channel.port}_{'api' if self.from_api else 'file'}_{channel.id}"


class Pin(Struct, frozen=True):
    """HAProxy holds a Nova address to the name in its certificate, or if that has none, to the CA that issued it."""

    name: str = ""
    ca: str = ""


class Services(Struct, frozen=True):
    """The host offers its guests Nova's metadata and these channels, under these options."""

    settings: Settings
    nova_servers: Servers
    nova_credentials: Credentials
    listeners: tuple[Listener, ...]
    channels_digest: str | None = None
    # These are by address.
    nova_pins: Mapping[str, Pin] = field(default_factory=dict)
    # There are none without usable credentials.
    issuer_servers: Servers = ()
    issuer_credentials: Credentials = field(default_factory=Credentials)
    # There is no listener for inbound channels without these.
    inbound_credentials: Credentials | None = None


def vm_key(project_id: str, instance_id: str | None) -> str:
    """A tenant can name any instance on a port, but not in another's project."""
    return f"{project_id} {instance_id}"


def checked_instance(device_id: str, vm_id: str | None) -> tuple[str, bool]:
    """Return the instance that a tenant's device_id names, and whether the hypervisor agrees."""
    if not device_id:
        raise InputError("the port has no device_id, so it belongs to no instance yet")
    if not text.is_uuid(device_id):
        raise InputError(f"device_id {text.shown(device_id)} is not a UUID")
    if vm_id and vm_id.lower() != device_id.lower():
        raise InputError(f"device_id {device_id} is not the VM on its interface, {text.shown(vm_id)}")
    return device_id.lower(), bool(vm_id)


def identities_of(ports: Iterable[Port | Skipped]) -> frozenset[Hashable]:
    """Return what ties each port's addresses to an instance and a project."""
    of = attrgetter("port_id", "instance_id", "project_id", "network_id", "parent_port_id", "mac", "addresses")
    return frozenset([of(each) for each in ports if isinstance(each, Port)])


def addresses_of(cidrs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cidr.partition("/")[0] for cidr in cidrs))
