"""Which backend a VM gets, what happens while none is up, and who is counted."""

import contextlib
import re
import socket

import pytest

from lab import guest_setups
from lab.backends import Echo
from lab.churn import stopped_agent
from lab.issuer import give_name
from lab.pki import Authority
from lab.prometheus import value
from lab.system import wait_until
from lab.upstream import Upstream
from tests.system.support import only_ovs, reaches, read_exactly, udp, wait_reaches

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
ALL = {"networks": ["*"]}


def backend_of(guest, kind, port=7):
    with contextlib.suppress(OSError), guest.connect(port, kind=KINDS[kind], timeout=5) as connection:
        connection.send(b"?")
        return connection.recv(1)


def is_refused(guest, port):
    try:
        guest.connect(port).close()
    except ConnectionRefusedError:
        return True
    return False


@only_ovs
@pytest.mark.parametrize("kind", KINDS)
def test_a_vm_keeps_to_one_backend_until_that_is_down(site, kind):
    backends, network = {name: Echo(site.lab, name) for name in (b"a", b"b", b"c")}, site.cloud.network()
    guests, keys = [site.boot(network).guest for _ in range(12)], {"protocol": kind, "port": 7, **ALL}

    def chosen():
        return [{backend_of(guest, kind) for _ in range(3)} for guest in guests]

    site.set_channels(echo=keys | {"backends": list(backends.values())})
    first = chosen()
    assert {len(each) for each in first} == {1} and len(set.union(*first)) > 1
    site.set_channels(echo=keys | {"backends": list(backends.values())[::-1], "idle_timeout": 99})
    with stopped_agent(site):
        pass
    assert chosen() == first
    backends[lost := min(first[0])].stop()
    assert [now == then and lost not in now for now, then in zip(chosen(), first, strict=True)] == [
        lost not in each for each in first
    ]
    assert None not in set.union(*chosen())
    backends[lost].start()
    for balance, expected in (("first", {b"a"}), ("connection", set(backends))):
        site.set_channels(**{balance: keys | {"backends": list(backends.values()), "balance": balance}})
        assert {backend_of(guests[0], kind) for _ in range(24)} == expected


@pytest.mark.core
def test_with_no_backend_up_a_connection_is_refused_and_one_that_came_before_loses_nothing(site):
    ours, theirs, own, other = Echo(site.lab), Echo(site.lab), site.boot(), site.boot()
    keys = {"protocol": "tcp", "port": 7}
    site.set_channels(
        ours=keys | {"backends": [ours], "networks": [own.network.id]},
        theirs=keys | {"backends": [theirs], "networks": [other.network.id]},
    )
    wait_reaches(own.guest, 7)
    ours.stop()
    with own.guest.connect(7, timeout=60) as early:
        early.sendall(b"sent into the outage")
        wait_until(lambda: is_refused(own.guest, 7), "the refusal", 60, 0.2)
        assert reaches(other.guest, 7, timeout=30)
        guest_setups.move_to_bridge(own.guest, own.mac, via=own.network.next_hop)
        assert is_refused(own.guest, 7)
        ours.start()
        assert read_exactly(early, 20) == b"sent into the outage"
    wait_reaches(own.guest, 7)


@only_ovs
def test_a_late_answer_is_delivered_though_the_flow_has_moved(site):
    guest, late = site.boot().guest, socket.socket(type=socket.SOCK_DGRAM)
    late.bind((site.lab.address, 0))
    late.settimeout(60)
    backends = [f"{site.lab.address}:{late.getsockname()[1]}", Echo(site.lab, b"standby ")]
    site.set_channels(slow={"protocol": "udp", "port": 7, "backends": backends, "balance": "first", **ALL})
    with late, udp(guest, 7, timeout=30) as flow:
        flow.send(b"first")
        late.sendto(*late.recvfrom(100))
        assert flow.recv(100) == b"first"
        flow.send(b"second")
        question = late.recvfrom(100)
        wait_until(lambda: reaches(guest, 7, socket.SOCK_DGRAM, 0.5), "the standby to take over", 60)
        late.sendto(*question)
        assert flow.recv(100) == b"second"


@pytest.mark.parametrize("family", [4, 6])
def test_a_guests_bridge_gets_udp_with_its_identity(site, family):
    port, backend = site.boot(), Echo(site.lab)
    site.set_channels(echo={"protocol": "udp", "port": 7, "backends": [backend], "proxy_protocol": True, **ALL})
    guest_setups.move_to_bridge(port.guest, guest_setups.made_up_mac(), via=port.network.next_hop)
    if site.cloud.ovn:
        port.guest.run(
            "ip", "neighbour", "replace", "fe80::a9fe:a9fe", "lladdr", port.network.metadata_mac, "dev", "br0"
        )
    address = port.addresses[family == 6]
    wait_reaches(port.guest, 7, kind=socket.SOCK_DGRAM, family=family, source=address)
    packed = socket.inet_pton(socket.AF_INET6 if family == 6 else socket.AF_INET, address)
    assert backend.heard[-1][16:].startswith(packed) and port.id.encode() in backend.heard[-1]


@only_ovs
def test_each_backend_with_tls_gets_its_own_name_as_host_and_so_does_its_check(site):
    authority, guest, hosts = Authority(site.lab), site.boot().guest, set()
    (site.secrets / "ca").write_bytes(authority.file.read_bytes())
    backends = {name: Upstream(site.lab, authority.server_context(name)) for name in ("one.lab.test", "two.lab.test")}
    for name, each in backends.items():
        give_name(name, site.lab.address)
        each.script = lambda got, name=name: (hosts.add((name, got.path, *got.header("Host"))), (200, {}, b""))[1]
    keys = {
        "protocol": "http",
        "port": 81,
        "tls": True,
        "tls_ca": "ca",
        "balance": "connection",
        "health_check_path": "/up",
    }
    site.set_channels(web=keys | ALL | {"backends": [f"{name}:{each.port}" for name, each in backends.items()]})
    expected = {(name, path, f"{name}:{each.port}") for name, each in backends.items() for path in ("/up", "/page")}
    wait_until(lambda: guest.answer_or_none("/page", 5, port=81) and len(hosts) >= 4, "requests and checks", 60, 0.2)
    assert hosts == expected


@only_ovs
def test_the_log_and_the_metrics_say_who_used_what(site):
    log, reloads = site.lab.directory / "access.log", site.haproxy_reloads()
    site.doorstep.configure(access_log=log)
    wait_until(lambda: (site.haproxy_reloads() or 0) > reloads, "the access log", 60)
    port, backend = site.boot(project_id="counted"), Echo(site.lab, b"hi")
    channels = {kind: {"protocol": kind, "port": 7, "backends": [backend], "idle_timeout": 2, **ALL} for kind in KINDS}

    def counts(channel):
        metrics, labels = (
            site.host.run("curl", "-sf", "http://127.0.0.1:9469/metrics").stdout,
            {"project": "counted", "channel": channel},
        )
        ways = (
            value(metrics, "doorstep_project_bytes_total", direction=each, **labels)
            for each in ("from_guests", "to_guests")
        )
        return value(metrics, "doorstep_project_connections_total", **labels), *ways

    for rounds in (1, 2):
        site.set_channels(**{kind: keys | {"idle_timeout": rounds + 1} for kind, keys in channels.items()})
        for kind in KINDS:
            with port.guest.connect(7, kind=KINDS[kind]) as connection:
                connection.send(bytes(1000))
                assert len(read_exactly(connection, 1002)) == 1002
            wait_until(lambda k=kind, n=rounds: log.read_text().count(f"service={k} ") == n, "the line", 60)
            assert counts(kind) == (rounds, 1000 * rounds, 1002 * rounds)
    lines = log.read_text().splitlines()
    assert all(re.match(r"\S+ service=", each) for each in lines)
    used = [each for each in lines if "service=metadata" not in each]
    assert len(used) == 4 and all(
        f"project=counted port={port.id}" in each and " bytes=1002 received=1000 " in each for each in used
    )
