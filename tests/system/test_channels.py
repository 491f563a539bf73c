"""TCP and UDP channels: who may use them, and what happens when that changes."""

import contextlib
import json
import os
import socket
import struct

import pytest

from doorstep.agent.host import connections
from doorstep.common.model.addresses import slot_v4
from doorstep.hypervisor.responder_control import counters
from lab.backends import Echo
from lab.host import DATAPATH
from lab.system import inside, ip, wait_until
from lab.traffic import Poller
from tests.system.support import echoes, reaches, read_exactly, udp, wait_reaches, who

OPTIONS = {"channel_connections_per_port": 8, "udp_flows_per_port": 8}
KINDS = (socket.SOCK_STREAM, socket.SOCK_DGRAM)


def pair(*backends, port=53, **keys):
    """A TCP and a UDP channel on one port number."""
    return {kind: {"protocol": kind, "port": port, "backends": list(backends), **keys} for kind in ("tcp", "udp")}


def listed(port):
    return json.loads(port.guest.request("/doorstep/v1/channels").body)["channels"]


@pytest.mark.core
def test_a_channel_is_open_only_where_it_is_granted(site):
    echo = Echo(site.lab)
    by_network, by_project, outsider = site.boot(), site.boot(project_id="friend"), site.boot()
    site.set_channels(**pair(echo, networks=[by_network.network.id], projects=["friend"], description="DNS"))
    for kind in KINDS:
        for family in (4, 6):
            for port in (by_network, by_project):
                wait_reaches(port.guest, 53, kind=kind, family=family)
            assert not reaches(outsider.guest, 53, kind=kind, family=family, timeout=0.3)
    assert listed(outsider) == []
    assert listed(by_project) == [
        {"name": name, "protocol": name, "port": 53, "description": "DNS"} for name in ("tcp", "udp")
    ]


@pytest.mark.core
def test_revoking_cuts_traffic_in_old_workers_too_and_disturbs_nobody_else(site):
    echo = Echo(site.lab)
    loses, keeps = site.boot(), site.boot()
    both = [loses.network.id, keeps.network.id]
    site.set_channels(**pair(echo, networks=both))
    flows = {port: [port.guest.connect(53, timeout=5), udp(port.guest, 53, timeout=5)] for port in (loses, keeps)}
    assert all(echoes(flow) for each in flows.values() for flow in each)
    with Poller(loses.guest, loses.instance_id) as poller:
        extra = {"protocol": "tcp", "port": 99, "backends": [echo]}
        site.set_channels(**pair(echo, networks=both), extra=extra)
        processes = site.haproxy.processes()
        assert processes.old
        site.set_channels(**pair(echo, networks=both[1:]), extra=extra)
        wait_until(lambda: not any(map(echoes, flows[loses])), "the cut", 60)
        poller.wait_for_more()
    assert site.haproxy.processes().reloads == processes.reloads
    assert all(map(echoes, flows[keeps]))
    assert poller.failures == []
    site.set_channels()
    wait_until(lambda: not any(map(echoes, flows[keeps])), "the cut", 60)
    wait_until(lambda: not site.haproxy.processes().old, "old workers to leave", 60)


def test_removing_a_port_closes_its_connections_to_backends(site):
    port = site.boot()
    with socket.create_server((site.lab.address, 0)) as server:
        server.settimeout(20)
        site.set_channels(**pair(f"{site.lab.address}:{server.getsockname()[1]}", networks=["*"]))
        with port.guest.connect(53) as connection:
            connection.send(b"hello")
            while (accepted := server.accept()[0]) and not has_data(accepted):
                accepted.close()
            site.cloud.unplug(port)
            accepted.settimeout(10)
            with accepted:
                assert not has_data(accepted)


def has_data(connection):
    """Whether data comes, rather than the end. Health checks send none."""
    try:
        return connection.recv(100) != b""
    except ConnectionResetError:
        return False


def test_a_port_number_that_passes_to_another_channel_takes_no_connection_along(site):
    echo, port = Echo(site.lab), site.boot()
    keys = {"protocol": "tcp", "port": 70, "backends": [echo], "networks": ["*"]}
    site.set_channels(old=keys)
    with port.guest.connect(70) as connection:
        assert echoes(connection)
        site.set_channels(new=keys)
        assert not echoes(connection)
    assert reaches(port.guest, 70)


def test_haproxy_can_end_sessions_where_the_kernel_cannot(site):
    echo, port = Echo(site.lab), site.boot()
    site.set_channels(**pair(echo, networks=["*"], proxy_protocol=True))
    slots = site.port_report(port)["slots"]
    with port.guest.connect(53) as cut, port.guest.connect(53) as kept:
        assert cut.recv(1000) and kept.recv(1000)
        site.haproxy.end_sessions(site.haproxy.processes().current, [(slots[port.addresses[0]], cut.getsockname()[1])])
        assert not echoes(cut)
        assert echoes(kept)


@pytest.mark.parametrize("family", [4, 6])
def test_proxy_protocol_gives_the_real_address_and_identity(site, family):
    port = site.boot()
    site.set_channels(**pair(Echo(site.lab), networks=["*"], proxy_protocol=True))
    for kind in KINDS:
        wait_reaches(port.guest, 53, kind=socket.SOCK_DGRAM)
        with port.guest.connect(53, family, kind) as connection:
            connection.send(b"payload")
            data = connection.recv(1000)
            data += b"" if data.endswith(b"payload") else read_exactly(connection, 7)
            address, source_port = connection.getsockname()[:2]
        size, domain = (4, socket.AF_INET) if family == 4 else (16, socket.AF_INET6)
        identity = f"{port.instance_id},{port.project_id},{port.id}".encode()
        assert data[:14] == b"\r\n\r\n\0\r\nQUIT\n\x21" + bytes([(1 if family == 4 else 2) << 4 | kind])
        assert socket.inet_ntop(domain, data[16 : 16 + size]) == address
        assert data[16 + 2 * size :].startswith(struct.pack("!HHBH", source_port, 53, 5, len(identity)) + identity)
        assert data[16 + int.from_bytes(data[14:16]) :] == b"payload"


def test_backends_fail_over_and_a_bad_name_harms_only_its_channel(site):
    first, second, port = Echo(site.lab), Echo(site.lab), site.boot()
    broken = {"protocol": "tcp", "port": 98, "backends": ["nowhere.invalid:1"], "networks": ["*"]}
    site.set_channels(**pair(first, "nowhere.invalid:1", second, networks=["*"]), broken=broken)
    assert "nowhere.invalid" in site.troubles()["name_unresolved"]
    assert not reaches(port.guest, 98)
    for stopped in (first, second):
        stopped.stop()
        assert all(reaches(port.guest, 53, kind=kind, timeout=5) for kind in KINDS for _ in range(4))
        stopped.start()
        site.set_channels()
        site.set_channels(**pair(first, second, networks=["*"]))
        wait_until(lambda: all(row["status"] != "DOWN" for row in site.haproxy.statistics()), "both to be up")


def test_a_backend_can_be_named(site):
    port = site.boot()
    echo = site.host.daemon("named", "dnsmasq", *DNSMASQ, "--listen-address=127.0.0.1", "--port=5300")
    site.set_channels(**pair("localhost:5300", networks=["*"]))
    for transport in ("+notcp", "+tcp"):
        wait_until(lambda transport=transport: dig(port, transport) == "192.0.2.44", "an answer from dnsmasq")
    echo.stop()


DNSMASQ = ("-k", "--conf-file=", "--no-resolv", "--bind-interfaces", "--pid-file=", "--address=/lab.test/192.0.2.44")


def dig(port, *options):
    return port.guest.run(
        "dig", "+short", "+time=1", *options, "@169.254.169.254", "lab.test", check=False
    ).stdout.strip()


def test_a_silent_udp_backend_is_left(site):
    echo, port = Echo(site.lab), site.boot()
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind((site.lab.address, 0))
        site.set_channels(
            udp=pair(f"{site.lab.address}:{silent.getsockname()[1]}", echo, networks=["*"], balance="connection")["udp"]
        )
        flows = [udp(port.guest, 53, timeout=0.2) for _ in range(2)]
        assert sorted(map(echoes, flows)) == [False, True]
        wait_until(lambda: all(map(echoes, flows)), "both flows to be answered")


def test_a_ports_connections_and_flows_are_capped_and_metadata_goes_on(site):
    echo, greedy, neighbour = Echo(site.lab), site.boot(), site.boot()
    site.set_channels(**pair(echo, networks=["*"], idle_timeout=2))

    def flows():
        return sum(channel.flows for channel in counters(site.state).udp.values())

    held = [greedy.guest.connect(53, family) for family in (4, 6) * 4]
    assert all(map(echoes, held))
    assert not reaches(greedy.guest, 53)
    assert reaches(neighbour.guest, 53)
    assert who(greedy.guest) == greedy.instance_id
    assert all(reaches(greedy.guest, 53, kind=socket.SOCK_DGRAM) for _ in range(30))
    assert flows() == 8
    wait_until(lambda: flows() == 0, "the flows to expire")


@pytest.mark.core
@pytest.mark.parametrize("family", [4, 6])
def test_datagrams_of_any_size_that_the_datapath_allows(site, family):
    port = site.boot(site.cloud.network(mtu=1400))
    site.set_channels(**pair(Echo(site.lab), networks=["*"]))
    wait_reaches(port.guest, 53, kind=socket.SOCK_DGRAM, family=family)
    # The userspace datapath corrupts fragments whose addresses it rewrites.
    for size in (1352, *((1400, 8000, 60000) if DATAPATH == "system" else ())):
        with udp(port.guest, 53, timeout=10, family=family) as flow:
            assert echoes(flow, os.urandom(size))


def test_real_ntp_and_iperf_work_through_channels(site):
    lab, port = site.lab, site.boot()
    ntp_port, iperf_port = lab.free_port(), lab.free_port()
    settings = ("local stratum 3", "allow all", f"port {ntp_port}", "cmdport 0", "bindcmdaddress /")
    # -x: neither chronyd may touch the machine's clock.
    lab.daemon("chronyd", "chronyd", "-d", "-x", "-u", "root", *settings, f"pidfile {lab.directory}/chronyd.pid")
    iperf = lab.daemon("iperf3", "iperf3", "--server", "--bind", lab.address, "--port", iperf_port)
    iperf.wait_until(lambda: lab.is_listening(iperf_port), "iperf3")
    site.set_channels(
        ntp={"protocol": "udp", "port": 123, "backends": [f"{lab.address}:{ntp_port}"], "networks": ["*"]},
        iperf={"protocol": "tcp", "port": 5201, "backends": [f"{lab.address}:{iperf_port}"], "networks": ["*"]},
    )
    asked = port.guest.run(
        "chronyd", "-Q", "-x", "-u", "root", "-t", "20", "server 169.254.169.254 iburst maxsamples 1"
    )
    assert "System clock wrong by" in asked.stderr

    def transferred():
        # iperf3 takes one client at a time, and a health check can be that one.
        done = port.guest.run("iperf3", "--client", "169.254.169.254", "--bytes", "20M", "--json", check=False)
        return json.loads(done.stdout)["end"].get("sum_sent", {}).get("bytes")

    assert wait_until(transferred, "iperf3 to finish") >= 20 * 2**20


def test_api_channels_work_beside_the_file_which_wins_a_clash(site):
    from_file, from_api = Echo(site.lab, b"file"), Echo(site.lab, b"api!")
    port, outsider = site.boot(), site.boot()
    site.set_channels(local={"protocol": "tcp", "port": 81, "backends": [from_file], "networks": ["*"]})
    keys = {"protocol": "tcp", "backends": [str(from_api)]}
    definitions = {"a": {"name": "clash", "port": 81, **keys}, "b": {"name": "fine", "port": 82, **keys}}
    site.cloud.publish_channels({**definitions, "c": {"name": "bad", "port": 80, **keys}})
    port.network.api_channels = ("a", "b", "c")
    site.cloud.save_network(port.network)
    wait_until(lambda: [each["name"] for each in listed(port)] == ["fine", "local"], "the API's channel")
    wait_until(lambda: site.troubles().keys() == {"channel_clash", "api_channel_refused"}, "both reasons")
    for number, name in ((81, b"file"), (82, b"api!")):
        with port.guest.connect(number) as connection:
            assert read_exactly(connection, 4) == name
    assert not reaches(outsider.guest, 82)
    site.cloud.publish_channels({})
    wait_until(lambda: not site.troubles(), "the troubles to pass")


def test_the_kernel_cuts_hundreds_of_peers_at_once_and_no_other(lab):
    namespace = lab.add_namespace("gw")
    ip("route add local 240.0.0.0/16 dev lo", namespace=namespace)
    with inside(namespace), contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 53)))
        for slot in range(1, 452):
            stack.enter_context(socket.create_connection(("127.0.0.1", 53), source_address=(slot_v4(slot), 0)))
            stack.enter_context(server.accept()[0])
        connections.abort(namespace, [each for each in connections.list_connections(namespace) if each.slot != 7])
        assert [each.slot for each in connections.list_connections(namespace)] == [7]
