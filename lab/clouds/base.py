"""What the two stand-in clouds share."""

import ipaddress
import itertools
import uuid
from dataclasses import dataclass, field

from lab.agent import Doorstep
from lab.guest import Guest

PROJECT = "5f3c1a9e7b2d4c6e8a0b1c2d3e4f5a6b"
_macs = itertools.count(1)


def new_id():
    return str(uuid.uuid4())


def new_mac():
    return "fa:16:3e:" + next(_macs).to_bytes(3).hex(":")


@dataclass(eq=False)
class Network:
    cidrs: tuple
    mtu: int
    id: str = field(default_factory=new_id)
    metadata_port_id: str = field(default_factory=new_id)
    metadata_mac: str = field(default_factory=new_mac)
    api_channels: tuple = ()
    policy: dict = field(default_factory=dict)
    project_id: str = PROJECT
    _hosts: object = field(default_factory=lambda: itertools.count(5))

    def addresses(self, number):
        """The address with this number in each subnet, with its prefix length."""
        subnets = map(ipaddress.ip_network, self.cidrs)
        return [f"{subnet[number]}/{subnet.prefixlen}" for subnet in subnets]

    def allocate(self):
        return self.addresses(next(self._hosts))

    @property
    def next_hop(self):
        """Where DHCP would route the metadata address."""
        return next((cidr.partition("/")[0] for cidr in self.addresses(2) if "." in cidr), None)


@dataclass(eq=False)
class Port:
    network: Network
    cidrs: list
    mac: str = field(default_factory=new_mac)
    id: str = field(default_factory=new_id)
    instance_id: str = field(default_factory=new_id)
    project_id: str = PROJECT
    parent: "Port | None" = None
    vlan: int | None = None
    subports: list = field(default_factory=list)
    policy: dict = field(default_factory=dict)
    # It is coming to its host by live migration.
    arriving: bool = False
    created_at: int | None = None
    # Set while it is plugged.
    guest: Guest | None = None

    @property
    def addresses(self):
        return [cidr.partition("/")[0] for cidr in self.cidrs]


class Cloud:
    """`host` is the first hypervisor. Ports are made, then plugged; `boot` does both."""

    ovn = None

    def doorstep(self, host=None, **options):
        return Doorstep(host or self.host, ovn=self.ovn, **options)

    def network(self, *cidrs, mtu=1500, **details):
        network = Network(cidrs or ("10.0.0.0/24", "fd00:1::/64"), mtu, **details)
        self.save_network(network)
        return network

    def port(self, network, cidrs=None, **details):
        port = Port(network, cidrs or network.allocate(), **details)
        self.save(port)
        return port

    def guest_for(self, port, host=None, on_link=False):
        via = None if on_link else port.network.next_hop
        return Guest(host or self.host, port.mac, port.cidrs, via, port.network.mtu)

    def boot(self, network, host=None, on_link=False, vouched=True, **details):
        port = self.port(network, **details)
        self.plug(port, self.guest_for(port, host, on_link), vouched)
        return port

    def add_subport(self, parent, network, vlan, **details):
        subport = self.port(network, parent=parent, vlan=vlan, instance_id="", **details)
        parent.subports.append(subport)
        self.save(parent)
        return subport

    def remove_subport(self, subport):
        subport.parent.subports.remove(subport)
        self.delete(subport)
        self.save(subport.parent)

    def plug(self, port, guest, vouched=True):
        port.guest = guest
        guest.host.vsctl("--no-wait", *self.plug_words(port, guest.tap, vouched))

    def plug_words(self, port, tap, vouched=True):
        """The ovs-vsctl arguments that plug one port, as Nova would. Several can be joined."""
        ids = {
            "iface-id": port.id,
            "attached-mac": port.mac,
            **({"vm-uuid": port.instance_id} if vouched else {}),
        }
        settings = [f'external_ids:{key}="{value}"' for key, value in ids.items()]
        return ["--", "add-port", "br-int", tap, "--", "set", "Interface", tap, *settings]

    def unplug(self, port):
        guest, port.guest = port.guest, None
        guest.host.vsctl("--no-wait", "del-port", guest.tap)

    def destroy(self, port):
        guest = port.guest
        self.unplug(port)
        self.delete(port)
        guest.destroy()
