"""What reads guests' bytes has no privilege, and guests can reach nothing else."""

import pwd
import random
import select
import socket
from pathlib import Path

import pytest

from doorstep.hypervisor.responder_control import counters
from lab.agent import SECRET
from lab.system import inside, ip, run, wait_until
from lab.traffic import META_DATA
from tests.system.support import reaches, who

OPTIONS = {"requests_per_second": 0, "sections": {"DEFAULT": {"debug": "true"}}}


def test_the_worker_and_every_thread_of_the_responder_are_unprivileged(site):
    site.boot()
    for pid in (site.haproxy.processes().current, *site.pids("responder")):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            status = dict(
                line.split(":\t", 1) for line in (thread / "status").read_text().splitlines() if ":\t" in line
            )
            assert "0" not in status["Uid"].split() + status["Gid"].split() + status["Groups"].split()
            assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0


def test_files_and_sockets_are_closed_to_other_users(site):
    site.boot()
    nobody = pwd.getpwnam("nobody").pw_uid
    assert "Permission denied" in run("ls", site.state.path, user=nobody, check=False).stderr
    for path in site.state.path.rglob("*"):
        assert path.is_dir() or path.stat().st_mode & 0o077 == 0, path


def test_no_secret_signature_or_user_data_is_logged(site):
    port = site.boot()
    site.cloud.add_subport(port, site.cloud.network(), 3)
    port.guest.request("/openstack/latest/password", "POST", b"a private body")
    [signature] = site.nova.received[-1].header("X-Instance-ID-Signature")
    site.boot()
    said = site.logs() + site.doorstep.command("status", "--json").stdout
    assert "DEBUG" in said
    assert not [text for text in (SECRET, signature, "a private body") if text in said]
    assert SECRET.encode() not in site.state.read("responder.v1.jsonl")
    holders = [each for each in site.state.path.iterdir() if each.is_file() and signature.encode() in each.read_bytes()]
    assert {each.stat().st_mode & 0o777 for each in holders} == {0o600}


@pytest.mark.core
def test_nothing_else_on_the_host_answers_a_guest(site):
    port = site.boot()
    guest = port.guest
    with inside(site.host.namespace):
        stream = socket.create_server(("", 2222), family=socket.AF_INET6, dualstack_ipv6=True)
        datagram = socket.socket(type=socket.SOCK_DGRAM)
    with stream, datagram:
        datagram.bind(("", 2222))
        for family in (4, 6):
            assert not reaches(guest, 2222, family=family)
            assert not reaches(guest, 2222, kind=socket.SOCK_DGRAM, family=family)
        ip(f"route add {site.host.address} via {port.network.next_hop}", namespace=guest.namespace)
        with inside(guest.namespace), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(b"x", (site.host.address, 2222))
        assert guest.run("ping", "-c1", "-W1", site.host.address, check=False).returncode == 1
        for listener, take in ((stream, stream.accept), (datagram, lambda: datagram.recv(1))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()


def test_mangled_requests_harm_nothing(site):
    port = site.boot()
    site.cloud.add_subport(port, site.cloud.network(), 3)
    before, chance = site.pids(), random.Random(3)
    etag = port.guest.request("/doorstep/v1/trunks").headers["ETag"].strip('"')
    long_poll = f"/doorstep/v1/trunks?wait_for_change=true&last_etag={etag}&timeout_sec=0.01"
    seeds, waiting = [META_DATA, long_poll, "/doorstep/v1/channels"], 0
    pieces = ["%", "%00", "%ff", "..", "//", "?", "&", "=", "\xff", "#", "http://x/", "*", "[", ";", "9" * 400, "\\"]
    for _ in range(400):
        target = chance.choice(seeds)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(target) + 1)
            target = target[:at] + chance.choice(pieces) + target[at:]
        method = chance.choice(["GET", "GET", "HEAD", "POST", "DELETE"])
        with port.guest.connect() as connection:
            connection.sendall(f"{method} {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode("latin-1"))
            # A long poll whose time limit was mangled away waits, and counts as one that does.
            if "wait_for_change=true" in target and not select.select([connection], [], [], 0.3)[0]:
                wait_until(lambda: select.select([connection], [], [], 0)[0] or counters(site.state).waiting, target)
                waiting += 1
                continue
            assert int(connection.recv(100).split()[1]) in (200, 400, 404, 405), (method, target)
    assert waiting
    assert site.pids() == before
    assert who(port.guest) == port.instance_id
