"""A greedy guest is slowed, then refused, and its neighbours are not. The same on both drivers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.deployment import Deployment
from lab.system import wait_until
from lab.traffic import CLOUD_INIT_PATHS, META_DATA
from tests.system.support import who


def deploy(lab, **options):
    site = Deployment(lab, "ovs", **options)
    return site, site.boot(), site.boot()


def test_two_cloud_init_runs_see_no_refusal_by_default(lab):
    site, port, _ = deploy(lab)
    assert {port.guest.request(path).status for path in CLOUD_INIT_PATHS * 2} == {200}
    assert site.haproxy.counter("delayed") == 0


def test_a_guest_that_asks_in_turn_is_only_slowed_and_a_flood_is_refused(lab):
    site, greedy, neighbour = deploy(lab, requests_per_second=5)
    assert {greedy.guest.request(META_DATA, family=family).status for family in (4, 6) * 8} == {200}
    assert site.haproxy.counter("delayed") > 0
    with ThreadPoolExecutor(40) as pool:
        flood = [pool.submit(greedy.guest.request, META_DATA, family=family) for family in (4, 6) * 20]
        assert who(neighbour.guest) == neighbour.instance_id
        refused = [each.result() for each in flood if each.result().status != 200]
    assert len(refused) >= 20
    assert {(answer.status, answer.headers["Retry-After"]) for answer in refused} == {(429, "1")}
    assert site.haproxy.counter("refused") == len(refused)


def test_the_stock_rate_limits_apply(lab):
    stock = {"rate_limit_enabled": "true", "base_window_duration": 600, "base_query_rate_limit": 4, "ip_versions": 4}
    site = Deployment(lab, "ovs", sections={"metadata_rate_limiting": stock})
    greedy, neighbour = (site.cloud.boot(site.cloud.network()) for _ in range(2))
    wait_until(lambda: site.is_ready(greedy) and site.is_ready(neighbour), "both ports")
    assert [greedy.guest.request(META_DATA, family=family).status for family in (4, 6) * 3] == [200] * 4 + [429] * 2
    assert who(neighbour.guest) == neighbour.instance_id


def test_idle_and_half_sent_connections_count_against_their_port_and_expire(lab):
    site, greedy, neighbour = deploy(
        lab, connections_per_port=4, sections={"metadata_haproxy": {"timeout_http_request": 4}}
    )

    def wait_counted(count):
        """A guest's connect returns before HAProxy has accepted the connection."""
        open_now = ("metadata", "FRONTEND", str(count))
        wait_until(
            lambda: open_now in [(row["pxname"], row["svname"], row["scur"]) for row in site.haproxy.statistics()],
            f"{count} open connections",
        )

    held = [greedy.guest.connect(family=family) for family in (6, 4)]
    held[0].send(b"GET /openstack HTT")
    held[1].send(b"POST /x HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf")
    # A round trip, so that the POST is admitted under the limit. Over it, its refusal would free a place.
    assert who(greedy.guest) == greedy.instance_id
    wait_counted(2)
    held += [greedy.guest.connect(family=family) for family in (6, 4)]
    wait_counted(4)
    assert greedy.guest.request(META_DATA).status == 429
    wait_counted(4)
    held += [greedy.guest.connect() for _ in range(4)]
    wait_counted(8)
    with pytest.raises(OSError):
        greedy.guest.request(META_DATA, timeout=2)
    assert who(neighbour.guest) == neighbour.instance_id
    assert all(connection.recv(100).startswith(b"HTTP/1.1 408") for connection in held)
    assert not [received for received in site.nova.received if received.method == "POST"]
    assert who(greedy.guest) == greedy.instance_id


def test_a_client_that_is_still_sending_gets_its_413_and_no_reset(lab):
    _, port, _ = deploy(lab)
    with port.guest.connect() as connection:
        connection.sendall(b"POST /x HTTP/1.1\r\nHost: x\r\nContent-Length: 20000\r\n\r\n")
        for _ in range(10):
            # The pauses are the client's slowness.
            time.sleep(0.01)
            connection.sendall(b"x" * 2000)
        assert connection.recv(100).split()[1] == b"413"


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"POST /x HTTP/1.1\r\nHost: x\r\nContent-Length: 16000\r\n\r\n" + b"x" * 16000, 200),
        (b"POST /x HTTP/1.1\r\nHost: x\r\nContent-Length: 16385\r\n\r\n", 413),
        (b"POST /x HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n", 200),
        (b"POST /x HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nfffff\r\n" + b"x" * 16384, 413),
        (b"GET /x HTTP/1.1\r\nHost: x\r\nX-Long: " + b"x" * 17000 + b"\r\n\r\n", 413),
        (b"GET /x HTTP/1.1\r\nHost: x\r\n" + b"X: y\r\n" * 101 + b"\r\n", 400),
        (b"POST /" + b"x" * 9000 + b" HTTP/1.1\r\nHost: x\r\nContent-Length: 16000\r\n\r\n" + b"x" * 16000, 413),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    ],
    ids=[
        "largest body",
        "body too large",
        "chunked",
        "chunked too large",
        "headers too large",
        "too many headers",
        "body after a long line",
        "HTTP/2",
    ],
)
def test_the_limits_on_a_request(site, request_bytes, status):
    with site.boot().guest.connect(timeout=5) as connection:
        connection.sendall(request_bytes)
        # HAProxy 3.4 takes HTTP/2's first line for a method that is not allowed.
        assert int(connection.recv(100).split()[1]) in (status, 405 if request_bytes.startswith(b"PRI") else status)
