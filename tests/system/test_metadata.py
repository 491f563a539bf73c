"""A guest's request reaches Nova under its own identity, and comes back unchanged."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.deployment import Deployment
from lab.system import ip, wait_until
from lab.traffic import META_DATA, Poller
from tests.system.support import who

EVERY_BYTE = bytes(range(256)) * 4


@pytest.mark.core
def test_guests_with_one_address_on_two_networks_each_get_their_own(site):
    first, second = site.boot(), site.boot()
    assert first.addresses == second.addresses
    for family in (4, 6):
        assert who(first.guest, family=family) == first.instance_id
        assert who(second.guest, family=family) == second.instance_id


@pytest.mark.core
def test_a_guest_can_route_on_link_and_from_any_fixed_address(site):
    network = site.cloud.network("10.0.0.0/24", "10.9.0.0/24", "fd00:1::/64")
    port = site.boot(network, on_link=True)
    for address in port.addresses:
        assert who(port.guest, family=6 if ":" in address else 4, source=address) == port.instance_id
        assert site.nova.received[-1].header("X-Forwarded-For") == [address]


def test_an_ipv6_only_network_is_served(site):
    port = site.boot(site.cloud.network("fd00:6::/64"))
    assert who(port.guest, family=6) == port.instance_id


@pytest.mark.core
def test_any_link_local_address_is_served(site):
    port = site.boot()
    for address in ("fe80::1234:5678:9abc:def0", "fe80::7"):
        ip("address flush dev eth0 scope link", f"address add {address}/64 dev eth0", namespace=port.guest.namespace)
        ip("neighbour flush dev eth0", namespace=port.guest.namespace)
        assert who(port.guest, family=6, source=address) == port.instance_id
        assert site.nova.received[-1].header("X-Forwarded-For") == [address]


@pytest.mark.parametrize("mtu", [pytest.param(1300, marks=pytest.mark.core), 9000])
def test_large_bodies_pass_at_any_mtu(site, mtu):
    port = site.boot(site.cloud.network(mtu=mtu))
    site.nova.script = lambda received: (200, {}, received.body * 60)
    for family in (4, 6):
        assert port.guest.request("/x", "POST", EVERY_BYTE * 15, family=family).body == EVERY_BYTE * 900


def test_links_grow_to_the_largest_mtu_on_the_userspace_switch(lab):
    def own_mtus():
        links = json.loads(site.host.run("ip", "-json", "link").stdout)
        return {each["mtu"] for each in links if each["ifname"].startswith("ds")}

    site = Deployment(lab, "ovn")
    site.boot(site.cloud.network(mtu=1400))
    assert own_mtus() == {1500}
    site.boot(site.cloud.network(mtu=9500))
    assert own_mtus() == {9500}


def test_a_guest_with_too_large_an_mtu_is_held_to_its_networks(site):
    port = site.boot(site.cloud.network(mtu=1300))
    ip("link set eth0 mtu 1500", namespace=port.guest.namespace)
    with port.guest.connect() as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1260


def test_bodies_methods_and_statuses_pass_unchanged(site):
    guest = site.boot().guest
    packed = gzip.compress(EVERY_BYTE)
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed)
    for reply, body in [
        ((200, {"Content-Type": "text/plain; charset=UTF-8"}, packed), packed),
        ((200, {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked"}, chunked), packed),
        *(((status, {}, b"as it was"), b"as it was") for status in (400, 403, 404, 409, 500)),
    ]:
        site.nova.script = lambda _, reply=reply: reply
        for method in ("GET", "POST", "PUT"):
            sent = None if method == "GET" else EVERY_BYTE
            answer = guest.request("/openstack/latest/password?a=%20b", method, sent)
            assert (answer.status, answer.body) == (reply[0], body)
            assert answer.headers.get("Content-Encoding") == reply[1].get("Content-Encoding")
            received = site.nova.received[-1]
            assert (received.method, received.path) == (method, "/openstack/latest/password?a=%20b")
            assert received.body == (sent or b"")


def test_only_allowed_headers_reach_nova(site):
    port = site.boot()
    forged = ["X-Instance-ID", "x-instance-id", "X_Instance_ID", "X-Tenant-ID", "X-Forwarded-For", "Cookie"]
    forged += ["X-Metadata-Provider", "X-Instance-ID-Signature", "X-Doorstep-Retry", "X-Doorstep-Guest", "Host"]
    request = "GET /openstack HTTP/1.1\r\n" + "".join(f"{name}: forged\r\n" for name in forged)
    with port.guest.connect() as connection:
        connection.sendall(f"{request}Connection: X-Instance-ID\r\nUser-Agent: test\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    received = {name.lower(): value for name, value in site.nova.received[-1].headers}
    assert len(received) == len(site.nova.received[-1].headers)
    assert received.pop("x-instance-id-signature") != "forged"
    assert received == {
        "x-instance-id": port.instance_id,
        "x-tenant-id": port.project_id,
        "x-forwarded-for": port.addresses[0],
        "user-agent": "test",
        "host": f"{site.nova.address}:{site.nova.port}",
    }


def test_a_request_sent_before_the_port_is_known_succeeds(site):
    port = site.cloud.port(site.cloud.network())
    guest = site.cloud.guest_for(port)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(who, guest)
        wait_until(lambda: "INCOMPLETE" in guest.run("ip", "neighbour").stdout, "the guest to ask")
        site.cloud.plug(port, guest)
        assert asking.result() == port.instance_id


@pytest.mark.core
def test_ports_come_and_go_without_a_reload_and_leave_nothing(site):
    stays = site.boot()
    before = site.flows(), site.host.vsctl("list-ports", "br-doorstep"), site.haproxy.processes()
    with Poller(stays.guest, stays.instance_id) as poller:
        for port in [site.boot(stays.network), site.boot()]:
            site.cloud.destroy(port)
        wait_until(lambda: (site.flows(), site.host.vsctl("list-ports", "br-doorstep")) == before[:2], "clean-up", 60)
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])
    assert site.haproxy.processes() == before[2]
    assert port.instance_id not in (site.state.path / "slots.map").read_text()


def test_pipelined_requests_are_answered(site):
    port = site.boot()
    with port.guest.connect() as connection:
        connection.sendall(f"GET {META_DATA} HTTP/1.1\r\nHost: x\r\n\r\nGET {META_DATA} HTTP/1.0\r\n\r\n".encode())
        assert connection.makefile().read().count(port.instance_id) == 2


def test_a_half_closed_request_is_answered(site):
    """Only one: HAProxy may end a half-closed connection after its first answer."""
    port = site.boot()
    with port.guest.connect() as connection:
        connection.sendall(f"GET {META_DATA} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        connection.shutdown(socket.SHUT_WR)
        assert port.instance_id in connection.makefile().read()
