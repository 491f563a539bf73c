"""A backend that is slow, or that only looks down, still serves. These paths are the same on both drivers."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from doorstep.responder.retries import VM_BUDGET
from lab.deployment import Deployment
from lab.site import Lab
from lab.system import wait_until
from lab.traffic import META_DATA
from lab.upstream import Upstream
from tests.system.support import who


@pytest.fixture(scope="module")
def shared_site():
    with Lab() as lab:
        yield Deployment(lab, "ovs", nova_check_interval=1)


def at(upstream):
    return f"{upstream.address}:{upstream.port}"


def row(site, upstream):
    return next(each for each in site.haproxy.statistics() if each["addr"] == at(upstream))


def wait_down(site, *upstreams):
    wait_until(lambda: all(row(site, each)["status"].startswith("DOWN") for each in upstreams), "the checks to fail")


def fails_checks(received):
    return (503, {}, b"") if received.path == "/" else None


def test_a_nova_that_takes_six_seconds_is_up_and_serves(site):
    port = site.boot()
    site.nova.script = lambda _: time.sleep(6)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(who, port.guest, timeout=30)
        checked = wait_until(
            lambda: int((now := row(site, site.nova))["check_duration"] or 0) > 4500 and now, "a check"
        )
        assert (checked["status"], asked.result()) == ("UP", port.instance_id)


def test_a_nova_that_looks_down_is_still_tried(site):
    port = site.boot()
    site.nova.script = fails_checks
    wait_down(site, site.nova)
    assert who(port.guest) == port.instance_id
    assert port.guest.request("/openstack/latest/password", "POST", b"x").status == 200


def test_a_request_is_retried_five_times_and_a_vm_spends_only_its_own_budget(site):
    lone, greedy, neighbour = site.boot(), site.boot(), site.boot()
    last_failure = [(503, {}, b"")]

    def script(received):
        if received.header("X-Instance-ID") in ([lone.instance_id], [greedy.instance_id]):
            return 503, {}, b""
        return received.path != "/" and last_failure and last_failure.pop()

    def count(port):
        return sum(each.header("X-Instance-ID") == [port.instance_id] for each in site.nova.received)

    site.nova.script, began = script, time.monotonic()
    with ThreadPoolExecutor(17) as pool:
        answers = [pool.submit(port.guest.request, META_DATA, timeout=30) for port in [lone, *[greedy] * 16]]
        wait_until(lambda: count(greedy) >= 16 + VM_BUDGET[1], "the budget to be spent")
        assert who(neighbour.guest) == neighbour.instance_id
        assert {each.result().status for each in answers} == {503}
    assert (count(lone), count(neighbour)) == (6, 2)
    # Retries that are in flight together all find the last of the budget. With no budget, there would be 96.
    assert count(greedy) <= 16 + VM_BUDGET[1] + 2 * 16 + time.monotonic() - began


@pytest.mark.parametrize("has_trunk", [False, True])
def test_an_abandoned_request_frees_its_place(site, has_trunk):
    port, released = site.boot(), threading.Event()
    if has_trunk:
        site.cloud.add_subport(port, port.network, 5)
        wait_until(lambda: "trunk_details" in port.guest.request(META_DATA).text, "the trunk")
    site.nova.script = lambda received: received.path != "/" and released.wait(60) and None
    try:
        client = port.guest.http()
        client.request("GET", META_DATA)
        wait_until(lambda: row(site, site.nova)["scur"] == "1", "the place to be taken")
        client.close()
        wait_until(lambda: row(site, site.nova)["scur"] == "0", "the place to be free")
    finally:
        released.set()


@pytest.mark.parametrize("has_trunk", [False, True])
def test_a_script_that_half_closes_waits_for_a_slow_answer_and_a_retry(site, has_trunk):
    port, failures = site.boot(), [(503, {}, b"")]
    if has_trunk:
        site.cloud.add_subport(port, port.network, 5)
        wait_until(lambda: "trunk_details" in port.guest.request(META_DATA).text, "the trunk")
    site.nova.script = lambda received: received.path != "/" and (failures.pop() if failures else time.sleep(0.3))
    with port.guest.connect() as connection:
        connection.sendall(f"GET {META_DATA} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        connection.shutdown(socket.SHUT_WR)
        assert port.instance_id.encode() in connection.makefile("rb").read()


def test_with_several_addresses_a_request_avoids_one_that_fails_or_hangs_and_health_survives_a_reload(lab):
    good, bad, web, sick, new = (Upstream(lab, secret=None) for _ in range(5))
    site = Deployment(lab, "ovs", good, nova_endpoints=f"{at(good)}, {at(bad)}", nova_check_interval=1)
    port, released = site.boot(), threading.Event()
    lab.on_close(released.set)

    # A host prefers one of the addresses.
    who(port.guest)
    if good.received:
        good, bad = bad, good
    bad.script = lambda received: received.path != "/" and (503, {}, b"")
    assert {who(port.guest) for _ in range(30)} == {port.instance_id}
    assert not any(each.header("X-Doorstep-Nova") for each in bad.received), "a retry went where it had failed"

    bad.received.clear()
    bad.script = lambda received: received.path != "/" and released.wait(60) and None
    with ThreadPoolExecutor() as pool:
        while not bad.received:
            stuck = pool.submit(who, port.guest, timeout=60)
            wait_until(lambda stuck=stuck: stuck.done() or bad.received, "the request to arrive")
        assert {who(port.guest) for _ in range(20)} == {port.instance_id}
        released.set()

    bad.script = sick.script = fails_checks
    channel = {"protocol": "http", "port": 81, "networks": ["*"], "health_check_path": "/"}
    site.set_channels(web={**channel, "backends": [at(web), at(sick)]})
    wait_down(site, bad, sick)
    # From now on their checks do not end, so the new worker can only have been told.
    released.clear()
    bad.script = sick.script = lambda _: released.wait(60) and None
    site.set_channels(web={**channel, "backends": [at(sick), at(new), at(web)]})
    states = [row(site, each)["status"].split()[0] for each in (good, bad, sick, new, web)]
    assert states == ["UP", "DOWN", "DOWN", "UP", "UP"]
    assert "config : parsing" not in site.logs()
