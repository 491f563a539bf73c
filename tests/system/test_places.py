"""Neither an idle connection, a slow reader nor one project keeps other guests from Nova."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from doorstep.common.contracts.proxy import LARGE_ANSWER_BYTES
from lab.deployment import Deployment
from lab.greed import USER_DATA, get, hold
from lab.system import wait_until
from lab.traffic import META_DATA
from lab.worker_servers import DOCUMENT, WorkerServer
from tests.system.support import who


def in_flight(site):
    return next(int(row["scur"]) for row in site.haproxy.statistics() if row["svname"] == "nova0")


def deaf(ports, sending):
    return hold(SimpleNamespace(greedy=ports), 16 * len(ports), sending=sending)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["apache", "uwsgi"])
def test_four_workers_serve_twenty_guests_beside_four_that_never_read(lab, kind):
    site = Deployment(lab, "ovs", WorkerServer(lab, kind))
    network = site.cloud.network()
    ports = [site.boot(network) for _ in range(24)]

    def crawl(port):
        return {port.guest.request(META_DATA, timeout=30).body for _ in range(5)}

    with deaf(ports[20:], get(USER_DATA) * 8), ThreadPoolExecutor(20) as pool:
        assert list(pool.map(crawl, ports[:20])) == [{DOCUMENT}] * 20


@pytest.mark.parametrize("first", [0, 15_000], ids=["at once", "after a small answer"])
def test_a_guest_that_never_reads_holds_no_place_and_no_connection(lab, first):
    site = Deployment(lab, "ovs")
    ports = [site.boot() for _ in range(4)]
    site.nova.script = lambda got: got.path != "/" and (200, {}, DOCUMENT if got.path == USER_DATA else b"x" * first)
    with deaf(ports, get("/small") * bool(first) + get(USER_DATA) * 8):
        wait_until(lambda: sum(each.path == USER_DATA for each in site.nova.received) >= 64, "the requests", 60)
        wait_until(lambda: not (in_flight(site) or site.nova.connections), "Nova to be left alone", 20)


def test_a_vm_with_an_answer_too_large_for_a_buffer_is_served_by_the_responder_from_then_on(lab):
    site, large = Deployment(lab, "ovs"), b"x" * 20 * LARGE_ANSWER_BYTES
    port = site.boot()
    site.nova.script = lambda got: got.path != "/" and (200, {}, large)
    assert port.guest.request(USER_DATA).body == large
    with deaf([port], get(USER_DATA)):
        wait_until(lambda: len(site.nova.received) == 17, "the requests", 60)
        wait_until(lambda: not in_flight(site), "the places to be free", 20)


def test_one_project_cannot_take_every_place(lab):
    site, released = Deployment(lab, "ovs", nova_concurrency=8), threading.Event()
    greedy, neighbour = [site.boot(project_id="greedy") for _ in range(6)], site.boot()
    site.nova.script = lambda got: got.path == "/slow" and released.wait(60) and None
    with contextlib.ExitStack() as stack:
        stack.callback(released.set)
        stack.enter_context(deaf(greedy, get("/slow")))
        wait_until(lambda: in_flight(site) == 6, "the project's places to be taken")
        assert who(neighbour.guest) == neighbour.instance_id
        assert in_flight(site) == 6
