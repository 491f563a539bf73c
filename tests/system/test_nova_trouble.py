"""Nova is slow, away or rotating its secrets. These paths are the same on both drivers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.deployment import Deployment
from lab.system import wait_until
from lab.traffic import CLOUD_INIT_PATHS, META_DATA, PASSWORD, Poller
from lab.upstream import Upstream
from tests.system.support import nova_is_down, who


@pytest.fixture
def site(lab):
    return Deployment(lab, "ovs")


def test_requests_in_a_short_outage_are_held_and_a_post_arrives_once(site):
    port = site.boot()
    site.nova.stop()
    with ThreadPoolExecutor() as pool:
        early = pool.submit(who, port.guest)
        wait_until(lambda: nova_is_down(site), "HAProxy to notice")
        post = pool.submit(port.guest.request, PASSWORD, "POST", b"secret")
        late = pool.submit(who, port.guest)

        def held():
            return sum(int(row["scur"]) for row in site.haproxy.statistics() if row["svname"] in ("hold", "responder"))

        wait_until(lambda: held() >= 3, "the requests to be held")
        site.nova.start()
        assert (early.result(), late.result(), post.result().status) == (port.instance_id, port.instance_id, 200)
    assert [received.body for received in site.nova.received if received.method == "POST"] == [b"secret"]


@pytest.mark.parametrize("fault", ["refuses", "answers 502", "hangs"])
def test_a_long_outage_ends_in_a_clean_503(lab, fault):
    site = Deployment(lab, "ovs", sections={"metadata_haproxy": {"timeout_server": 2}})
    guest, released = site.boot().guest, threading.Event()
    if fault == "refuses":
        site.nova.stop()
    else:
        site.nova.script = lambda _: (fault == "hangs" and released.wait(30), (502, {}, b"internal detail"))[1]
    # cloud-init's own time-out.
    answer = guest.request(META_DATA, timeout=10)
    released.set()
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    assert answer.text == "Metadata is not available yet. Try again.\n"


@pytest.mark.core
def test_no_guest_gets_a_part_of_an_answer_that_nova_breaks_off(site):
    guest, failures = site.boot().guest, []
    site.nova.script = lambda received: received.path != "/" and failures and failures.pop()
    for sent in (0, 4, 49_000):
        broken = 200, {"Content-Length": sent + 1, "Connection": "close"}, bytes(sent)
        failures.append(broken)
        answer = guest.request(META_DATA)
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
        assert guest.request(META_DATA, "HEAD").status == 200
        # A request with no User-Agent takes the long way, which can repeat it.
        failures.append(broken)
        with guest.connect() as connection, connection.makefile("rb") as reply:
            connection.sendall(f"GET {META_DATA} HTTP/1.0\r\n\r\n".encode())
            assert (b'"uuid"' in reply.read(), failures) == (True, [])


def test_a_failed_get_is_repeated_and_a_failed_post_is_not(site):
    port = site.boot()
    failures = [(503, {}, b""), (502, {}, b""), (504, {}, b"")]
    site.nova.script = lambda received: received.path != "/" and failures and failures.pop()
    assert who(port.guest) == port.instance_id
    assert failures == []
    failures.append((503, {}, b""))
    assert port.guest.request(PASSWORD, "POST", b"secret").status == 503
    assert [received.method for received in site.nova.received].count("POST") == 1


def test_a_second_endpoint_takes_over(lab):
    first, second = Upstream(lab), Upstream(lab)
    site = Deployment(lab, "ovs", first, nova_endpoints=f"{first.address}:{first.port}, {second.address}:{second.port}")
    port = site.boot()
    with Poller(port.guest, port.instance_id) as poller:
        if second.received:
            first, second = second, first
        first.stop()
        poller.wait_for_more(10)
        first.start()
        second.script = lambda _: (503, {}, b"")
        poller.wait_for_more(10)
    assert (poller.failures, poller.wrong) == ([], [])
    for each in (first, second):
        assert {received.header("Host")[0] for received in each.received} == {f"{each.address}:{each.port}"}


def test_a_slow_answer_arrives_and_delays_nobody_else(site):
    slow, other, released = site.boot(), site.boot(), threading.Event()
    site.nova.script = lambda received: "vendor" in received.path and released.wait(30) and None
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(slow.guest.request, "/openstack/latest/vendor_data2.json", timeout=30)
        wait_until(lambda: site.nova.received, "the slow request")
        assert who(other.guest) == other.instance_id
        released.set()
        assert waiting.result().status == 200


def test_a_boot_storm_queues_and_every_guest_gets_every_file(lab):
    site = Deployment(lab, "ovs", nova_concurrency=16)
    network = site.cloud.network("10.0.0.0/23")
    ports = [site.cloud.boot(network) for _ in range(200)]
    wait_until(lambda: sum(port["ready"] for port in site.report()["ports"]) == 200, "all ports", 120)
    in_flight, peaks = set(), []

    def slow(received):
        if received.path != "/":
            in_flight.add(id(received))
            peaks.append(len(in_flight))
            time.sleep(0.03)
            in_flight.discard(id(received))

    site.nova.script = slow
    with ThreadPoolExecutor(len(ports)) as pool:
        crawls = pool.map(lambda port: [port.guest.request(path) for path in CLOUD_INIT_PATHS], ports)
        for port, answers in zip(ports, crawls, strict=True):
            assert {(answer.status, port.instance_id in answer.text) for answer in answers} == {(200, True)}
    # They are all of one project, which may have three quarters of the places.
    assert 8 <= max(peaks) <= 12


def test_the_shared_secret_rotates_without_a_restart(site):
    port = site.boot()
    kept_alive = port.guest.http()
    site.nova.secret = "the new secret"
    assert port.guest.request(META_DATA).status == 403
    site.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": "the new secret"}})
    port.guest.wait_served(META_DATA)
    kept_alive.request("GET", META_DATA)
    assert kept_alive.getresponse().status == 200
    site.doorstep.configure({"DEFAULT": {"nova_metadata_port": "broken"}})
    wait_until(lambda: "config_refused" in site.troubles(), "the reason")
    assert who(port.guest) == port.instance_id
