"""Real clients and servers, each over a direct link and over a channel. The channel may never do worse."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from lab.deployment import Deployment
from lab.guest import METADATA
from lab.openstack.services import RabbitMq
from lab.pki import Authority
from lab.services import clients, servers
from lab.services.recipes import recipes
from lab.site import Lab
from lab.system import wait_until
from tests.system.support import assert_no_failure_is_logged

# This is longer than any of metadata's time-outs.
SILENCE_SECONDS = 35


class Row(NamedTuple):
    keys: dict
    server: object
    # This takes an address, a port, and whether the link is direct.
    client: object


def table(lab, guest, authority):
    rpc, ca = authority.issue("rpc.example"), authority.file
    sites = [(name, lab.folder(name), authority.issue(name)) for name in ("portal.example", "site.example")]
    for name, folder, _ in sites:
        (folder / "which").write_text(name)
    mirror = [("mirror", servers.fill_mirror(lab.folder("mirror")), None)]

    def dig(*more):
        return lambda at, port, _: clients.Command(
            guest, "192.0.2.1", "dig", f"@{at}", "-p", port, "+time=3", *more, "known.example"
        )

    def chrony(at, port, _):
        words = "chronyd", "-Q", "-x", "-u", "root", "-t", 4, f"server {at} port {port} iburst maxsamples 1"
        return clients.Command(guest, "System clock wrong by", *words)

    def apt(at, port, _):
        return clients.Command(
            guest, "a package of the lab", *clients.apt_words(lab.folder(lab.unique("apt")), f"http://{at}:{port}/")
        )

    tls = {"tls": True, "tls_ca": "ca"}
    return {
        "chrony": Row({"protocol": "udp", "port": 123}, lambda: servers.chrony(lab), chrony),
        "dig": Row({"protocol": "udp", "port": 5300}, lambda: servers.unbound(lab), dig()),
        "dig-tcp": Row({"protocol": "tcp", "port": 5300}, lambda: servers.unbound(lab), dig("+tcp")),
        "resolver": Row({"protocol": "dns", "port": 53}, lambda: servers.unbound(lab), dig()),
        "apt": Row({"protocol": "http", "port": 3142}, lambda: servers.apache(lab, mirror), apt),
        "grpc": Row(
            {"protocol": "tcp", "port": 4317, **tls, "tls_server_name": "rpc.example", "tls_alpn": ["h2"]},
            lambda: servers.grpc(lab, rpc),
            lambda at, port, is_direct: clients.Program(guest, clients.GRPC, at, port, ca if is_direct else ""),
        ),
        "virtual-hosts": Row(
            {"protocol": "http", "port": 8080, **tls, "tls_server_name": "site.example", "health_check_path": "/which"},
            lambda: servers.apache(lab, sites),
            lambda at, port, is_direct: clients.KeptHttp(guest, at, port, "site.example", ca if is_direct else None),
        ),
    }


class Scene:
    """Each row has a primary and a standby. The direct client has only the address of the primary."""

    def __init__(self, lab):
        self.site, authority, self.rabbit = Deployment(lab, "ovs"), Authority(lab), RabbitMq(lab)
        self.guest = guest = self.site.boot().guest
        lab.join(guest.namespace)
        (self.site.secrets / "ca").write_bytes(authority.file.read_bytes())
        rows = table(lab, guest, authority)
        self.servers = {name: [row.server(), row.server()] for name, row in rows.items()}
        self.servers["syslog"] = [servers.rsyslog(lab), servers.rsyslog(lab)]
        keys = {name: row.keys for name, row in rows.items()} | {"syslog": {"protocol": "tcp", "port": 514}}
        usual = {"networks": ["*"], "balance": "first"}
        self.channels = {
            name: keys[name] | usual | {"backends": [each.wait() for each in own]} for name, own in self.servers.items()
        }
        self.channels["amqp"] = recipes(trove=[f"{lab.address}:{self.rabbit.port}"])["trove"] | usual
        self.rabbit.wait()
        self.site.set_channels(**self.channels)
        self.clients = {
            name: (
                row.client(lab.address, self.servers[name][0].port, True),
                row.client(METADATA[4], row.keys["port"], False),
            )
            for name, row in rows.items()
        }
        places = (lab.address, self.rabbit.port), (METADATA[4], 5672)
        self.clients["amqp"] = tuple(clients.Program(guest, clients.AMQP, *each) for each in places)

    def outcomes(self):
        """Return whether each row works directly, and over its channel."""
        with ThreadPoolExecutor(4) as pool:
            return dict(
                zip(
                    self.clients,
                    pool.map(lambda pair: tuple(each.works() for each in pair), self.clients.values()),
                    strict=True,
                )
            )

    def failing(self):
        return [name for name, (_, through) in self.outcomes().items() if not through]

    def each(self, verb, *numbers):
        chosen = [own[number] for own in self.servers.values() for number in numbers]
        for server in chosen:
            getattr(server, verb)()
        for server in chosen if verb == "start" else ():
            server.wait()


@pytest.fixture(scope="module")
def scene():
    with Lab() as lab:
        yield Scene(lab)
        assert_no_failure_is_logged(lab)


def test_every_row_works_through_a_reload_and_a_long_silence(scene):
    assert scene.outcomes() == dict.fromkeys(scene.clients, (True, True))
    assert "channel_down" not in scene.site.doorstep.command("status").stdout
    time.sleep(SILENCE_SECONDS)
    assert scene.outcomes() == dict.fromkeys(scene.clients, (True, True))
    reloads, scene.channels["amqp"]["idle_timeout"] = scene.site.haproxy_reloads(), 4000
    scene.site.set_channels(**scene.channels)
    assert scene.site.haproxy_reloads() > reloads
    assert scene.outcomes() == dict.fromkeys(scene.clients, (True, True))


def test_a_standby_takes_over_as_soon_as_a_direct_client_could_reconnect(scene):
    scene.each("stop", 0)
    # A connection dies with its server, whatever the link.
    assert set(scene.failing()) <= {"grpc", "virtual-hosts"}
    wait_until(lambda: scene.clients["grpc"][1].works(), "gRPC's own pause before it reconnects")
    assert scene.failing() == []
    scene.each("start", 0)


def test_an_outage_loses_no_more_than_on_a_direct_link(scene):
    collectors, guest = scene.servers["syslog"], scene.guest
    # The direct forwarder has a collector of its own, so that the two are counted apart.
    own = servers.rsyslog(scene.site.lab).wait()
    direct, through = clients.LogForwarder(guest, own.address, own.port), clients.LogForwarder(guest, METADATA[4], 514)

    def log_for_a_while():
        for _ in range(20):
            direct.send(), through.send()
            time.sleep(0.1)

    def has_caught_up():
        direct.send(), through.send()
        time.sleep(0.3)
        return direct.sent not in direct.missing(own) and through.sent not in through.missing(*collectors)

    wait_until(has_caught_up, "the first lines", 60)
    own.stop(), scene.each("stop", 0, 1)
    log_for_a_while()
    assert {name for name, works in scene.outcomes().items() if any(works)} == {"amqp"}
    for port in (514, 8080):
        for family in (4, 6):
            with pytest.raises(ConnectionRefusedError):
                guest.connect(port, family)
    log_for_a_while()
    own.start(), scene.each("start", 0, 1)
    wait_until(has_caught_up, "the queues to drain", 60)
    wait_until(lambda: not scene.failing(), "every service", 60)
    # Each forwarder loses the line that it writes to a closed connection.
    assert len(through.missing(*collectors)) <= len(direct.missing(own)) + 1
