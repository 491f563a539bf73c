"""Doorstep's memory on 21 networks, with no feature in use and with all of them."""

import socket
import urllib.request

from benchmarks.tools import Table
from lab.backends import Echo
from lab.deployment import Deployment
from lab.guards import EVERY_GUARD, token_of
from lab.guest import METADATA
from lab.inbound import Listener
from lab.issuer import Issuer, ask
from lab.pki import Authority
from lab.site import Lab
from lab.system import inside, wait_until
from lab.traffic import META_DATA
from lab.upstream import Upstream
from lab.usage import pss_mib

_NETWORKS, _METRICS_PORT, _CALLER = 21, 9469, "prometheus.example.org"


def _plain(lab):
    site = Deployment(lab, "ovn")
    for _ in range(_NETWORKS):
        site.boot().guest.wait_served()
    return site


def _with_everything(lab):
    own, issuer, echo, web = Authority(lab), Issuer(lab), Echo(lab), Upstream(lab, secret=None)
    nova = Upstream(lab, own.server_context("nova.test", address=lab.address))
    sections = {
        "DEFAULT": {"nova_metadata_protocol": "https", "auth_ca_cert": own.file},
        "metadata_policy": EVERY_GUARD,
    }
    options = {"access_log": lab.directory / "access.log", "metrics_listen": f"127.0.0.1:{_METRICS_PORT}"}
    site = Deployment(lab, "ovn", nova, sections=sections, **options)
    issuer.enrol(site.doorstep)
    listener, backends = Listener(site.doorstep), [f"{web.address}:{web.port}"]
    site.set_channels(
        web={"protocol": "http", "port": 80, "names": ["web.example"], "backends": backends, "networks": ["*"]},
        resolver={"protocol": "dns", "port": 53, "networks": ["*"]},
        **{each: {"protocol": each, "port": 82, "backends": [echo], "networks": ["*"]} for each in ("tcp", "udp")},
    )
    node = {"name": "node", "protocol": "tcp", "port": 9100, "direction": "in", "callers": [_CALLER]}
    site.cloud.publish_channels({"node": node})
    ports = [site.boot(site.cloud.network(api_channels=("node",))) for _ in range(_NETWORKS)]
    issuer.place(*ports)
    site.cloud.add_subport(ports[0], ports[1].network, 7)
    wait_until(lambda: "trunk_details" in ports[0].guest.request(META_DATA).text, "the trunk")
    for port, guest in ((port, port.guest) for port in ports):
        wait_until(lambda guest=guest: ask(guest).status == 200, "an identity token")
        guest.wait_served(headers=token_of(guest))
        guest.wait_served("/", headers={"Host": "web.example"})
        guest.run("dig", f"@{METADATA[4]}", "web.example")
        with inside(guest.namespace):
            server = socket.create_server(("", 9100))
        status, stream = listener.stream(_CALLER, port.id, 9100)
        with server, stream:
            if status != 200:
                raise RuntimeError(f"the inbound channel gave {status}")
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            with guest.connect(82, kind=kind) as connection:
                connection.send(b"x")
                connection.recv(1)
    with inside(site.host.namespace), urllib.request.urlopen(f"http://127.0.0.1:{_METRICS_PORT}/metrics") as scrape:
        scrape.read()
    return site


def run(_plot):
    table = Table((f"Memory (PSS), {_NETWORKS} networks", "Agent", "Responder", "HAProxy", "All"))
    for name, build in (("Metadata alone", _plain), ("Every feature in use", _with_everything)):
        with Lab() as lab:
            site = build(lab)
            wait_until(lambda site=site: not site.haproxy.processes().old, "the old workers to leave", 60)
            parts = [pss_mib(site.pids(each)) for each in ("agent", "responder", "haproxy")]
            table.add(name, *(f"{each:.0f} MiB" for each in (*parts, sum(parts))))
    return table
