"""Requests that do not come with their port's own MAC and address together, and neighbours who abuse that.

No port here has port security, so every guest may send any frame.
"""

import contextlib
import itertools
import json
import socket

import pytest

from doorstep.common.model.addresses import ALIASES_V4, GATEWAY_MAC, link_local_of
from doorstep.hypervisor import responder_control
from lab import guest_setups as setups
from lab.backends import Echo
from lab.guest import METADATA, Guest
from lab.spoofer import Spoofer
from lab.system import ip, run, sysctl, wait_until
from lab.traffic import META_DATA
from tests.system.support import is_silent, only_ovn, only_ovs, reaches, udp, wait_reaches, who

LIMIT = 4
OPTIONS = {"connections_per_port": LIMIT, "udp_flows_per_port": LIMIT}


def second_nic(site, first, network=None, **details):
    port = site.cloud.port(network or first.network, instance_id=first.instance_id, **details)
    site.cloud.plug(port, Guest(site.host, port.mac, port.cidrs, beside=first.guest))
    wait_until(lambda: site.is_ready(port), "the second NIC to be served", 60)
    settle(site)
    return port


def settle(site):
    if site.cloud.ovn:
        site.cloud.ovn.nbctl("--wait=hv", "sync")


def open_channels(site):
    backend = Echo(site.lab)
    common = {"port": 7, "backends": [str(backend)], "networks": ["*"]}
    site.set_channels(stream={"protocol": "tcp", **common}, datagram={"protocol": "udp", **common})


def add_router(site, *networks):
    """It has each network's first address, and routes 169.254.169.254 to the first one's metadata port."""
    ovn, name = site.cloud.ovn, site.lab.unique("router")
    ovn.nbctl("lr-add", name)
    for network in networks:
        inner, outer, mac = site.lab.unique("lrp"), site.lab.unique("lsp"), setups.made_up_mac()
        ovn.nbctl(
            *("lrp-add", name, inner, mac, *network.addresses(1)),
            *("--", "lsp-add", f"neutron-{network.id}", outer, "--", "lsp-set-type", outer, "router"),
            *("--", "lsp-set-addresses", outer, "router", "--", "lsp-set-options", outer, f"router-port={inner}"),
        )
        network.router_mac = mac
    ovn.nbctl("--wait=hv", "lr-route-add", name, f"{METADATA[4]}/32", networks[0].next_hop)


def take_all_frames(site, port):
    """As Neutron has it without port security: OVN also gives this port the frames for MACs that it does not know."""
    if site.cloud.ovn:
        site.cloud.ovn.nbctl(
            "--wait=hv", "lsp-set-addresses", port.id, " ".join([port.mac, *port.addresses]), "unknown"
        )


@pytest.mark.core
def test_both_addresses_answer_pings(site):
    guest = site.boot().guest
    assert guest.pings(4, timeout=20) and guest.pings(6, timeout=20)


@pytest.mark.core
def test_a_bridge_with_its_own_mac_gets_tcp_and_udp(site):
    port = site.boot()
    open_channels(site)
    wait_reaches(port.guest, 7, kind=socket.SOCK_DGRAM)
    take_all_frames(site, port)
    setups.move_to_bridge(port.guest, setups.made_up_mac())
    assert who(port.guest) == who(port.guest, family=6, source=port.addresses[1]) == port.instance_id
    assert [each.header("X-Forwarded-For") for each in site.nova.received[-2:]] == [[a] for a in port.addresses]
    assert port.guest.pings(timeout=20) and reaches(port.guest, 7, timeout=20)
    assert reaches(port.guest, 7, kind=socket.SOCK_DGRAM, timeout=20)
    # A container on the bridge would look the same.
    assert is_silent(port.guest, family=6)


@only_ovs
@pytest.mark.parametrize("setup", [setups.change_mac, setups.move_to_macvlan])
def test_the_switch_port_names_a_guest_that_ignores_its_ports_mac(site, setup):
    port = site.boot()
    setup(port.guest, setups.made_up_mac())
    assert who(port.guest) == who(port.guest, family=6, source=port.addresses[1]) == port.instance_id


@only_ovs
def test_such_a_guests_waiting_request_outlives_a_restart_of_the_agent(site):
    port = site.boot()
    setups.change_mac(port.guest, setups.made_up_mac())
    tag = port.guest.request("/doorstep/v1/channels").headers["ETag"].strip('"')
    with contextlib.closing(port.guest.http(timeout=60)) as waiting:
        waiting.request("GET", f"/doorstep/v1/channels?wait_for_change=true&timeout_sec=200&last_etag={tag}")
        site.doorstep.stop()
        site.doorstep.start()
        open_channels(site)
        assert json.load(waiting.getresponse())["channels"]


@pytest.mark.core
def test_a_bond_asks_from_either_nics_address(site):
    first = site.boot()
    second = second_nic(site, first)
    setups.bond(first.guest, second.guest)
    for address in (*first.addresses, *second.addresses):
        assert who(first.guest, family=6 if ":" in address else 4, source=address) == first.instance_id
        assert site.nova.received[-1].header("X-Forwarded-For") == [address]


def test_a_reply_returns_by_the_nic_that_asked_and_ends_with_the_addresss_port(site):
    first = site.boot()
    second = second_nic(site, first, site.cloud.network("10.9.0.0/24"))
    open_channels(site)
    sysctl(first.guest.namespace, ipv4__conf__all__rp_filter=1)
    options = {"source": second.addresses[0]}
    assert who(first.guest, **options) == first.instance_id
    assert reaches(first.guest, 7, kind=socket.SOCK_DGRAM, timeout=20, **options)

    def aliases_connected():
        return run("ss", "-Htn", "dst", ALIASES_V4, namespace=site.report()["namespace"]).stdout

    with first.guest.connect(7, **options):
        wait_until(aliases_connected, "the connection to show")
        site.cloud.unplug(second)
        wait_until(lambda: is_silent(first.guest, **options), "the address to go with its port")
        wait_until(lambda: not aliases_connected(), "its connection to be cut")
    assert who(first.guest) == first.instance_id


def test_nics_with_one_address_on_two_networks_are_each_themselves(site):
    first = site.boot()
    second = second_nic(site, first, site.cloud.network(), cidrs=first.cidrs)
    assert who(first.guest) == who(second.guest, family=6) == first.instance_id
    assert site.doorstep.status()["healthy"]


def test_a_tenants_device_id_makes_no_port_a_sibling(site):
    victim = site.boot()
    thief = site.boot(site.cloud.network("10.9.0.0/24"), instance_id=victim.instance_id, vouched=False)
    ip(f"address add {victim.addresses[0]}/32 dev eth0", namespace=thief.guest.namespace)
    assert is_silent(thief.guest, source=victim.addresses[0])


def test_a_routed_pod_is_not_served(site):
    port = site.boot()
    assert is_silent(setups.add_pod(port.guest))
    assert who(port.guest) == port.instance_id


@only_ovn
@pytest.mark.core
def test_a_guest_asks_through_its_router(site):
    port = site.boot()
    add_router(site, port.network)
    setups.keep_only_a_default_route(port.guest, "10.0.0.1")
    setups.route_metadata(port.guest, link_local_of(port.network.router_mac), family=6)
    assert who(port.guest, timeout=30) == who(port.guest, family=6, timeout=30) == port.instance_id
    assert site.nova.received[-1].header("X-Forwarded-For") == [link_local_of(port.mac)]


def spoofers_of(site, victim):
    """Return neighbours on the victim's network, and on OVN behind its router, each with its next hops."""
    network = victim.network
    near = site.boot(network)
    take_all_frames(site, near)
    if not site.cloud.ovn:
        return [(near, [GATEWAY_MAC])]
    far = site.boot(site.cloud.network("10.9.0.0/24", "fd00:9::/64"))
    take_all_frames(site, far)
    add_router(site, network, far.network)
    return [
        (near, [network.metadata_mac, network.router_mac]),
        (far, [far.network.metadata_mac, far.network.router_mac]),
    ]


def test_a_spoofer_learns_nothing_and_takes_none_of_its_victims_connections(site):
    victim = site.boot()
    sibling = second_nic(site, victim)
    gateway, slot = site.report()["namespace"], site.port_report(victim)["slots"][victim.addresses[0]]
    addresses = (*victim.addresses, link_local_of(victim.mac), *sibling.addresses)
    for neighbour, hops in spoofers_of(site, victim):
        with Spoofer(neighbour.guest) as spoofer, Spoofer(victim.guest) as witness:
            asked = len(site.nova.received)
            macs = neighbour.mac, setups.made_up_mac(), victim.mac, sibling.mac
            for hop, mac, address in itertools.product(hops, macs, addresses):
                # From its own MAC any link-local address is its own, as another test shows.
                if (mac, address) != (neighbour.mac, link_local_of(victim.mac)):
                    spoofer.try_handshakes(mac, hop, address, 3 * LIMIT)
            # Its own request comes last, and shows that it does hear what is sent to it.
            assert who(neighbour.guest) == neighbour.instance_id
            assert spoofer.addresses_answered() == {neighbour.addresses[0]}
            assert len(site.nova.received) == asked + 1
            if site.cloud.ovn:
                wait_until(
                    lambda: victim.addresses[0] in witness.addresses_answered(), "the answers to reach the victim"
                )
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(contextlib.closing(victim.guest.http())) for _ in range(LIMIT)]
            for connection in held:
                connection.request("GET", META_DATA)
                assert json.load(connection.getresponse())["uuid"] == victim.instance_id
        assert site.haproxy.counter("delayed") == site.haproxy.counter("refused") == 0
        wait_until(lambda: not run("ss", "-Htn", "dst", slot, namespace=gateway).stdout, "the victim's closes")


def test_a_guest_with_a_neighbours_link_local_address_gets_its_own_data(site):
    victim = site.boot()
    thief, address = site.boot(victim.network), link_local_of(victim.mac)
    ip(f"address add {address}/64 dev eth0", namespace=thief.guest.namespace)
    assert who(thief.guest, family=6, source=address) == thief.instance_id


def test_a_spoofers_datagrams_take_none_of_its_victims_flows(site):
    victim = site.boot()
    neighbours = spoofers_of(site, victim)
    backend = Echo(site.lab)
    site.set_channels(datagram={"protocol": "udp", "port": 7, "backends": [str(backend)], "networks": ["*"]})
    with udp(victim.guest, 7, timeout=20) as flow:
        flow.send(b"first")
        assert flow.recv(100) == b"first"
        [before] = responder_control.counters(site.state).udp.values()
        for neighbour, hops in neighbours:
            with Spoofer(neighbour.guest) as spoofer:
                # A router leaves no trace of the sender, so beyond the first hop only port security stops a spoofer.
                for hop, address in itertools.product(hops[:1], victim.addresses):
                    spoofer.send_datagrams(neighbour.mac, hop, address, 7, 3 * LIMIT)
                    # On OVN, only port security keeps a neighbour from a made-up MAC, as from the victim's own.
                    for source in () if site.cloud.ovn else (address, link_local_of(victim.mac)):
                        spoofer.send_datagrams(setups.made_up_mac(), hop, source, 7, 3 * LIMIT)
            assert reaches(neighbour.guest, 7, kind=socket.SOCK_DGRAM, timeout=20)
    [after] = responder_control.counters(site.state).udp.values()
    assert (after.to_backends - before.to_backends, after.evicted) == (len(neighbours), 0)


@only_ovn
def test_the_replies_for_a_port_that_is_down_reach_no_neighbour(site):
    victim = site.boot()
    neighbour = site.boot(victim.network)
    for port in (victim, neighbour):
        take_all_frames(site, port)
    site.cloud.ovn.nbctl("--wait=hv", "lsp-set-enabled", victim.id, "disabled")
    with Spoofer(neighbour.guest) as spoofer:
        for mac in (neighbour.mac, victim.mac):
            spoofer.try_handshakes(mac, victim.network.metadata_mac, victim.addresses[0], 3)
        assert who(neighbour.guest) == neighbour.instance_id
        assert spoofer.addresses_answered() == {neighbour.addresses[0]}


def test_a_port_with_too_many_addresses_is_served_from_the_first(site):
    network = site.cloud.network("10.0.0.0/22")
    port = site.boot(network, cidrs=[network.addresses(number)[0] for number in range(5, 305)])
    assert who(port.guest, source=port.addresses[64]) == who(port.guest, source=port.addresses[254]) == port.instance_id
    assert is_silent(port.guest, source=port.addresses[256])
    assert "ready; only the first 256 of its 300 addresses are used" in site.doorstep.command("status").stdout
    site.cloud.destroy(port)
