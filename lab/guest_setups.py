"""What owners do to the network inside their guests."""

import itertools
from types import SimpleNamespace

from lab.guest import METADATA, Guest
from lab.system import ip, sysctl, wait_until

_macs = itertools.count(1)


def made_up_mac():
    """One that no port has."""
    return "02:00:00:" + next(_macs).to_bytes(3).hex(":")


def route_metadata(guest, via=None, family=4):
    """With no `via`, the metadata address is on-link."""
    hop = f"via {via} onlink" if via else ""
    ip(f"route replace {METADATA[family]} dev {guest.device} {hop}", namespace=guest.namespace)


def keep_only_a_default_route(guest, gateway):
    ip(f"route delete {METADATA[4]}", f"route add default via {gateway}", namespace=guest.namespace)


def take_advertised_route(guest):
    """As systemd-networkd does unasked. The route comes with the router's next advertisement."""
    settings = {"accept_ra_rt_info_max_plen": 128, "router_solicitations": -1, "router_solicitation_interval": 1}
    sysctl(guest.namespace, **{f"ipv6__conf__{guest.device}__{key}": value for key, value in settings.items()})
    ip(f"link set {guest.device} down", f"link set {guest.device} up", namespace=guest.namespace)


def has_advertised_route(guest):
    return "proto ra" in guest.run("ip", "-6", "route", "show", METADATA[6]).stdout


def change_mac(guest, mac):
    """The NIC then ignores frames for its port's MAC, as a member of a bond with a MAC of its own does."""
    ip(f"link set {guest.device} address {mac}", namespace=guest.namespace)


def move_to_bridge(guest, mac, via=None):
    """A Linux bridge also takes the frames that are for a member's MAC."""
    _move_addresses(guest, "br0", via, f"link add br0 address {mac} type bridge", "link set eth0 master br0")


def move_to_macvlan(guest, mac, via=None):
    sysctl(guest.namespace, ipv6__conf__eth0__disable_ipv6=1)
    _move_addresses(guest, "mv0", via, f"link add mv0 link eth0 address {mac} type macvlan")


def _move_addresses(guest, device, via, *making):
    guest.device = device
    addresses = (f"address add {cidr} dev {device}" for cidr in guest.cidrs)
    ip("address flush dev eth0", *making, f"link set {device} up", *addresses, namespace=guest.namespace)
    route_metadata(guest, via)
    if any(":" in cidr for cidr in guest.cidrs):
        # The kernel may take a second to see the device's carrier, and only then starts IPv6 on it.
        wait_until(lambda: "fe80::/64" in guest.run("ip", "-6", "route", "show", "dev", device).stdout, "IPv6", 60)


def bond(active, backup):
    """Two NICs as an active-backup bond shows them on the wire. Not every kernel has the bonding driver."""
    addresses = (f"address add {cidr} dev {active.device}" for cidr in backup.cidrs)
    ip(f"address flush dev {backup.device}", *addresses, namespace=active.namespace)
    change_mac(backup, active.mac)


def add_pod(guest, masquerade=False):
    """A container in the guest, with an address that no port has. The guest is its router."""
    node = SimpleNamespace(lab=guest.host.lab, namespace=guest.namespace, run=guest.host.run)
    pod = Guest(node, made_up_mac(), ["172.30.0.2/24"], via="172.30.0.1")
    ip(f"link set {pod.tap} arp on", f"address add 172.30.0.1/24 dev {pod.tap}", namespace=guest.namespace)
    forward(guest)
    if masquerade:
        guest.run("iptables", "-w", "-t", "nat", "-A", "POSTROUTING", "-s", pod.address, "-j", "MASQUERADE")
    return pod


def add_site_behind_a_narrow_link(guest, mtu=1280):
    """Return a machine with the usual MTU, which the guest masquerades from beyond a tunnel."""
    router = add_pod(guest)
    guest.run("iptables", "-w", "-t", "nat", "-A", "POSTROUTING", "-s", "172.30.0.0/16", "-j", "MASQUERADE")
    ip(f"link set {router.tap} mtu {mtu}", "route add 172.30.1.0/24 via 172.30.0.2", namespace=guest.namespace)
    node = SimpleNamespace(lab=guest.host.lab, namespace=router.namespace)
    machine = Guest(node, made_up_mac(), ["172.30.1.2/24"], via="172.30.1.1")
    lines = f"link set eth0 mtu {mtu}", f"link set {machine.tap} arp on", f"address add 172.30.1.1/24 dev {machine.tap}"
    ip(*lines, namespace=router.namespace)
    forward(router)
    return machine


def forward(guest):
    """Make it a router, and one that does not send its neighbours elsewhere."""
    sysctl(guest.namespace, ipv4__ip_forward=1, ipv4__conf__all__send_redirects=0, ipv4__conf__eth0__send_redirects=0)
