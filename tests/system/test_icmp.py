"""A guest's ICMP error reaches the socket that it is about, and no other guest's."""

import socket
import struct
from ipaddress import ip_address

import pytest

from doorstep.common.model.addresses import LINK_LOCAL
from lab import guest_setups as setups
from lab.backends import Echo
from lab.guest import METADATA
from lab.system import inside, run, wait_until
from tests.system.support import echoes, udp, wait_reaches

LARGE = b"x" * 20_000


def too_big(guest, connection, family, mtu=1280, about=None):
    """Say, as a router in the guest would, that the next packet of this connection did not fit."""
    kind = socket.AF_INET if family == 4 else socket.AF_INET6
    own, peer = connection.getsockname(), connection.getpeername()
    ends = b"".join(socket.inet_pton(kind, each.partition("%")[0]) for each in (peer[0], about or own[0]))
    is_tcp = connection.type == socket.SOCK_STREAM
    sequence = 0
    if is_tcp:
        # TCP_REPAIR shows the number that the guest expects next.
        for option, value in ((19, 1), (20, 1)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        sequence = connection.getsockopt(socket.IPPROTO_TCP, 21) % 2**32
        connection.setsockopt(socket.IPPROTO_TCP, 19, 0)
    quote = ends + struct.pack("!HHI", peer[1], own[1], sequence) + bytes(20)
    if family == 4:
        message = struct.pack("!BBxxIBxH4xBBxx", 3, 4, mtu, 0x45, 1500, 64, 6 if is_tcp else 17) + quote
        message = message[:2] + (-int.from_bytes(message) % 0xFFFF).to_bytes(2) + message[4:]
    else:
        message = struct.pack("!BBxxIIHBB", 2, 0, mtu, 6 << 28, 1460, 6 if is_tcp else 17, 64) + quote
    with inside(guest.namespace), socket.socket(kind, socket.SOCK_RAW, 1 if family == 4 else 58) as raw:
        raw.sendto(message, (METADATA[family], 0, *peer[2:]))


def path_mtu(site, peer):
    namespace = site.report()["namespace"]
    words = run("ip", "route", "get", peer, "oif", "gateway", namespace=namespace).stdout.split()
    return int(words[words.index("mtu") + 1])


@pytest.mark.core
@pytest.mark.parametrize("bridged", [False, True], ids=["from the NIC", "from a bridge"])
def test_a_machine_behind_a_narrow_link_gets_large_answers(site, bridged):
    port = site.boot()
    site.nova.script = lambda got: got.path == "/large" and (200, {}, LARGE)
    site.set_channels(mirror={"protocol": "tcp", "port": 81, "backends": [site.nova], "networks": ["*"]})
    if bridged:
        setups.move_to_bridge(port.guest, setups.made_up_mac(), port.network.next_hop)
    machine = setups.add_site_behind_a_narrow_link(port.guest)
    assert [machine.request("/large", port=number, timeout=30).body for number in (80, 81)] == [LARGE] * 2


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
@pytest.mark.parametrize("source", ["IPv4", "fixed IPv6", "link-local"])
def test_an_error_lowers_the_path_mtu_of_its_own_slot(site, kind, source):
    port, echo, family = site.boot(), Echo(site.lab), 4 if source == "IPv4" else 6
    site.set_channels(
        **{name: {"protocol": name, "port": 7, "backends": [echo], "networks": ["*"]} for name in ("tcp", "udp")}
    )
    address = None if source == "link-local" else port.addresses[family == 6]
    wait_reaches(port.guest, 7, kind=kind, family=family, source=address)
    slot = site.port_report(port)["slots"][address or LINK_LOCAL].removesuffix("/64")
    with port.guest.connect(7, family, kind, source=address) as connection:
        assert echoes(connection)
        lower_half = 1 if address else int(ip_address(connection.getsockname()[0])) % 2**64
        peer = slot if family == 4 else ip_address(slot) + lower_half
        assert path_mtu(site, peer) > 1280
        too_big(port.guest, connection, family)
        wait_until(lambda: path_mtu(site, peer) == 1280, "the gateway to learn the MTU")
        assert echoes(connection)


def test_an_error_about_a_neighbours_address_changes_nothing(site):
    port, echo = site.boot(), Echo(site.lab)
    victim = site.boot(port.network)
    site.set_channels(udp={"protocol": "udp", "port": 7, "backends": [echo], "networks": ["*"]})
    own, other = (site.port_report(each)["slots"][each.addresses[0]] for each in (port, victim))
    with udp(port.guest, 7) as flow:
        too_big(port.guest, flow, 4, mtu=600, about=victim.addresses[0])
        too_big(port.guest, flow, 4)
        wait_until(lambda: path_mtu(site, own) == 1280, "the later error to arrive")
    assert path_mtu(site, other) > 1280
