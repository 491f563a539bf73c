"""Each instance keeps its own connection to Nova, and so meets one worker and one cache."""

import threading
from collections import defaultdict

import pytest

from lab.deployment import Deployment
from lab.system import wait_until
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
    for port in ports * rounds:
        assert who(port.guest) == port.instance_id
    own = [seen[port.instance_id] for port in ports]
    assert len(set().union(*own)) == sum(map(len, own)), "two instances shared a connection"
    # HAProxy closes some idle connections every five seconds, which a slow run may meet.
    assert sum(map(len, own)) <= len(ports) * rounds // 2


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
