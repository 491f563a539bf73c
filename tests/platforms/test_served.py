"""A dual-stack port is served over each address family that the kernel has."""

import json
import socket

import pytest

from lab.backends import Echo
from lab.system import HAS_IPV6, wait_until
from lab.traffic import META_DATA
from tests.system.support import wait_reaches, who

pytestmark = pytest.mark.core
FAMILIES = (4, 6) if HAS_IPV6 else (4,)


def test_a_guest_is_served_by_haproxy_and_the_responder(site):
    port = site.boot(site.cloud.network(mtu=1400))
    for family in FAMILIES:
        assert who(port.guest, family=family) == port.instance_id

    subport = site.cloud.add_subport(port, site.cloud.network("10.5.0.0/24"), 7)
    wait_until(lambda: site.port_report(port)["subports"] == 1, "the subport", 60)
    for family in FAMILIES:
        document = json.loads(port.guest.request(META_DATA, family=family).body)
        assert document["uuid"] == port.instance_id
        assert subport.id in document["meta"][f"trunk_details::{port.mac}"]

    keys = {"port": 53, "backends": [Echo(site.lab)], "networks": ["*"]}
    site.set_channels(**{protocol: {"protocol": protocol, **keys} for protocol in ("tcp", "udp")})
    for family in FAMILIES:
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            wait_reaches(port.guest, 53, kind=kind, family=family)

    for words in (["status"], ["trace", port.id], ["check"]):
        done = site.doorstep.command(*words)
        assert done.returncode == 0, done.stdout + done.stderr


def test_new_guests_are_served_after_the_databases_return(site):
    gone = site.boot()
    for server in (site.host.ovsdb_server, *([site.cloud.ovn.sb_server] if site.cloud.ovn else [])):
        server.stop()
        server.start()
    site.host.vsctl("--retry", "show")
    site.cloud.destroy(gone)
    port = site.boot()
    assert who(port.guest) == port.instance_id
    wait_until(lambda: not site.port_report(gone), "the deleted port to be forgotten", 60)
