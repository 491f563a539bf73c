"""What only the ovs driver does: steering on a bridge that is someone else's."""

import contextlib
import socket

import pytest

from doorstep.common.contracts import records
from lab.deployment import Deployment
from lab.guest import METADATA
from lab.system import inside, ip, wait_until
from tests.system.support import is_silent, udp, who

_ALL_PROTOCOLS = 3


@pytest.fixture
def site(lab):
    return Deployment(lab, "ovs")


def test_metadata_packets_never_reach_the_uplink(site):
    served = site.boot()
    skipped = site.cloud.boot(served.network, instance_id="not a UUID", vouched=False)
    site.wait_skipped(skipped, "device_id")
    ip("link add uplink up type veth peer name wire", "link set wire up", namespace=site.host.namespace)
    site.host.vsctl("add-port", "br-int", "uplink")
    with inside(site.host.namespace):
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
    wire.bind(("wire", 0))
    wire.settimeout(10)
    site.doorstep.stop()
    for port in (served, skipped):
        router = "lladdr 02:00:00:00:00:99 dev eth0"
        lines = [f"neighbour replace {hop} {router}" for hop in (port.network.next_hop, METADATA[6], "10.0.0.250")]
        ip(*lines, "address add 10.0.0.200/24 dev eth0", namespace=port.guest.namespace)
        for options in ({}, {"family": 6}, {"source": "10.0.0.200"}):
            with udp(port.guest, 123, **options) as flow:
                flow.send(b"to the metadata address")
    # Sent last, this shows that the wire does carry what is not ours.
    with inside(skipped.guest.namespace), socket.socket(type=socket.SOCK_DGRAM) as ordinary:
        ordinary.sendto(b"ordinary traffic", ("10.0.0.250", 9))
    with contextlib.closing(wire):
        while b"ordinary traffic" not in (frame := wire.recv(2000)):
            assert b"to the metadata address" not in frame


def test_a_guest_that_routes_through_a_real_port_is_served_and_its_arp_left_alone(site):
    port = site.boot()
    router = site.boot(port.network)
    ip(f"route replace {METADATA[4]} via {router.addresses[0]}", namespace=port.guest.namespace)
    assert who(port.guest) == port.instance_id
    assert router.mac in port.guest.run("ip", "neighbour", "show", router.addresses[0]).stdout


def test_the_receipt_comes_once_the_port_is_served(site):
    port = site.cloud.boot(site.cloud.network())

    def value(key):
        return site.host.vsctl("--if-exists", "get", "Port", port.guest.tap, f'external_ids:"{key}"')

    wait_until(lambda: value(records.READY_KEY), "the receipt")
    assert port.mac in "".join(site.flows())
    assert who(port.guest, timeout=5) == port.instance_id


@pytest.mark.parametrize(
    ("facts", "reason"),
    [('"{"', "not JSON"), ('"{\\"version\\":2}"', "format version 2"), ('"{\\"version\\":1}"', "lacks")],
)
def test_facts_that_cannot_be_read_stop_only_their_port(site, facts, reason):
    port, neighbour = site.boot(), site.boot()
    site.host.vsctl("set", "Port", port.guest.tap, f'external_ids:"{records.FACTS_KEY}"={facts}')
    site.wait_skipped(port, reason)
    assert is_silent(port.guest)
    assert who(neighbour.guest) == neighbour.instance_id


def test_other_peoples_flows_are_left_alone(site):
    site.host.ofctl("add-flow", "br-int", "cookie=0x77,priority=9,udp,tp_dst=9,actions=drop")
    before = site.flows("br-int")
    port = site.boot()
    site.doorstep.stop()
    site.doorstep.start()
    site.cloud.destroy(port)
    wait_until(lambda: site.flows("br-int") == before, "the steering flows to go")
