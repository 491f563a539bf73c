"""One VM, with all its ports, takes what it may of each shared resource, and nothing of its neighbour's fails."""

import contextlib
import http.client
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from doorstep.agent.plan.retirement import OLD_WORKERS_PER_VM
from doorstep.responder.access_log import BURST_SECONDS
from lab.greed import ECHO_PORT, WAYS, Scene, get, hold
from lab.site import Lab
from lab.system import inside, wait_until
from lab.usage import pss_mib
from tests.system.support import assert_no_failure_is_logged, echoes, reaches


@pytest.fixture(scope="module")
def shared_scene():
    with Lab() as lab:
        yield Scene(lab, "ovs")


@pytest.fixture
def scene(shared_scene):
    site = shared_scene.site
    wait_until(lambda: row(site, "metadata", "FRONTEND")["scur"] == "0", "the last test's connections to end", 60)
    yield shared_scene
    assert_no_failure_is_logged(site.lab)


def row(site, proxy, server):
    return next(each for each in site.haproxy.statistics() if (each["pxname"], each["svname"]) == (proxy, server))


def metric(site, name, labels):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 9469, timeout=60)) as client:
        with inside(site.host.namespace):
            client.connect()
        client.request("GET", "/metrics")
        families = text_string_to_metric_families(client.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.mark.parametrize("way", WAYS)
def test_a_greedy_vm_reaches_a_limit_and_its_neighbour_is_served(scene, way):
    misbehave, counter = WAYS[way]
    before = metric(scene.site, *counter)
    with misbehave(scene):
        wait_until(lambda: metric(scene.site, *counter) > before, "the limit to be counted", 60, 0.2)
        for errand in scene.errands() * 5:
            errand()


def test_a_vms_lines_in_the_access_log_are_bounded_and_its_neighbours_are_kept(scene):
    site, dropped = scene.site, ("doorstep_limited_total", {"resource": "access_log"})
    before, began, start = metric(site, *dropped), time.monotonic(), scene.access_log.stat().st_size
    for port in scene.greedy * 200:
        port.guest.connect().close()
    wait_until(lambda: metric(site, *dropped) > before, "lines to be dropped")
    scene.neighbour.guest.request("/still-logged")
    wait_until(lambda: b"/still-logged" in scene.access_log.read_bytes(), "the neighbour's line")
    lines = scene.access_log.read_bytes()[start:].splitlines()
    assert len(lines) <= 10 * (BURST_SECONDS + time.monotonic() - began) + 1


def test_a_client_that_gives_up_while_it_waits_leaves_no_line_in_haproxys_log(scene):
    before = scene.site.haproxy.counter("delayed")
    with scene.greedy[0].guest.connect(timeout=30) as connection:
        with hold(scene, 140, sending=get("/openstack")):
            wait_until(lambda: scene.site.haproxy.counter("delayed") > before, "requests to wait")
            connection.sendall(b"GET /openstack HTTP/1.0\r\n\r\n")
            connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100).split()[1] in (b"200", b"429")


def test_a_deaf_vm_gets_no_copy_of_its_list_of_trunks_for_each_connection(scene):
    site, responder = scene.site, scene.site.pids("responder")
    before = pss_mib(responder)
    wait_until(lambda: row(site, "metadata", "FRONTEND")["scur"] == "0", "earlier connections to end", 60)
    with hold(scene, 60, sending=get("/doorstep/v1/trunks"), nics=2):
        wait_until(lambda: int(row(site, "responder", "responder")["scur"]) >= 40, "the answers to begin")
        scene.errands()[1]()
        # The list is nearly a megabyte.
        assert pss_mib(responder) - before < 0.4 * int(row(site, "responder", "responder")["scur"])


@pytest.fixture
def small(lab):
    return Scene(lab, "ovn", channel_connections_per_port=OLD_WORKERS_PER_VM + 5, connections_per_port=8)


def reload(scene):
    number = scene.site.haproxy.processes().reloads
    scene.site.set_channels(**scene.channels, edited={**scene.channels["stream"], "port": 1000 + number})


def test_connections_count_across_reloads_and_old_workers_are_ended_at_the_greedy_vms_cost(small):
    site, nics = small.site, [port.guest for port in small.greedy]
    idle = [nics[number % 2].connect() for number in range(8)]
    wait_until(lambda: row(site, "metadata", "FRONTEND")["scur"] == "8", "the idle connections")
    mount, pins = small.neighbour.guest.connect(ECHO_PORT), []
    assert echoes(mount)
    for number in range(OLD_WORKERS_PER_VM + 3):
        pins.append(nics[number % 2].connect(ECHO_PORT))
        assert echoes(pins[-1])
        reload(small)
        if number == 0:
            assert nics[0].request("/openstack").status == 429
            for each in idle:
                each.close()
            nics[0].wait_served(timeout=5)
    wait_until(lambda: len(site.haproxy.processes().old) == OLD_WORKERS_PER_VM + 1, "the bound")
    assert echoes(mount)
    assert [echoes(each) for each in pins] == [True, False, False, *[True] * OLD_WORKERS_PER_VM]
    wait_until(lambda: metric(site, "doorstep_limited_total", {"resource": "old_workers"}) == 2, "both to be counted")

    held = f"/channel_connections {OLD_WORKERS_PER_VM + 1}\n"
    wait_until(lambda: held in site.haproxy.ask("@1 show map held.map") + "\n", "the count to follow")
    more = [nics[number % 2].connect(ECHO_PORT) for number in range(4)]
    assert all(map(echoes, more))
    assert not reaches(nics[0], ECHO_PORT)
    for each in pins:
        each.close()
    wait_until(lambda: reaches(nics[0], ECHO_PORT), "the VM to have room again")
