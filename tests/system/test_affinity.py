"""Each instance keeps its own connection to Nova, and so meets one worker and one cache."""

import threading
from collections import defaultdict

import pytest

from lab.deployment import Deployment
from lab.system import wait_until
from lab.traffic import PASSWORD
from tests.system.support import who


def note_connections(nova):
    """Return the connections of each instance, as they come. The stand-in has a thread for each connection."""
    seen = defaultdict(set)

    def note(received):
        for instance_id in received.header("X-Instance-ID"):
            seen[instance_id].add(threading.current_thread())

    nova.script = note
    return seen


@pytest.mark.core
def test_guests_that_reconnect_for_each_request_each_stay_on_one_connection(lab):
    site = Deployment(lab, "ovs")
    network = site.cloud.network()
    ports = [site.boot(network) for _ in range(5)]
    seen = note_connections(site.nova)
    rounds = 10
    for port in (each for each in ports for _ in range(rounds)):
        assert who(port.guest) == port.instance_id
    own = [seen[port.instance_id] for port in ports]
    assert len(set().union(*own)) == sum(map(len, own)), "two instances shared a connection"
    # HAProxy closes a connection that has been idle for a moment, which a slow run often meets.
    assert sum(map(len, own)) < len(ports) * rounds


@pytest.mark.core
def test_a_request_that_cannot_be_repeated_never_meets_a_connection_that_nova_is_closing(lab):
    site = Deployment(lab, "ovs")
    port, used = site.boot(), set()

    def close_all_but_new_connections(received):
        if received.method != "GET" and threading.current_thread() in used:
            raise ConnectionAbortedError
        used.add(threading.current_thread())

    site.nova.script = close_all_but_new_connections
    for method in ("POST", "POST", "PUT", "DELETE"):
        assert who(port.guest) == port.instance_id
        assert port.guest.request(PASSWORD, method, b"secret").status == 200
    with port.guest.connect() as script:
        script.sendall(f"POST {PASSWORD} HTTP/1.0\r\nContent-Length: 1\r\n\r\nx".encode())
        assert script.recv(100).split()[1] == b"200"


@pytest.mark.core
def test_a_post_that_nova_drops_gets_503(lab):
    site = Deployment(lab, "ovs")
    port = site.boot()
    assert who(port.guest) == port.instance_id

    def drop(received):
        if received.method == "POST":
            raise ConnectionAbortedError

    site.nova.script = drop
    assert port.guest.request(PASSWORD, "POST", b"secret").status == 503
    assert [received.method for received in site.nova.received].count("POST") == 1


def test_idle_connections_are_bounded_however_many_guests_ask(lab):
    site = Deployment(lab, "ovs", nova_concurrency=4)
    network = site.cloud.network()
    ports = [site.boot(network) for _ in range(12)]
    seen = note_connections(site.nova)
    for port in ports:
        assert who(port.guest) == port.instance_id
    threads = set().union(*seen.values())
    # A longer wait would let the periodic purge hide a pool that has no bound.
    wait_until(lambda: sum(thread.is_alive() for thread in threads) <= 2 * 4, "the surplus to be closed", 2)
