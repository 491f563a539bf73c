"""The guards of a metadata policy. tests/platforms/test_nova.py has the spellings of paths, against real Nova."""

import contextlib
import re
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from doorstep.common.contracts import lease
from doorstep.common.contracts.guards import AUDITED, Guard
from doorstep.common.contracts.identity import signature
from doorstep.health import frames
from lab import faults, guest_setups
from lab.agent import SECRET
from lab.churn import stopped_agent
from lab.guards import TOKEN, TOKEN_PATH, TTL, USER_DATA, Wiretap, refuser, token_of
from lab.guest import METADATA, Guest
from lab.system import has_ended, kill, wait_until
from lab.traffic import META_DATA, PASSWORD

OPTIONS = {"requests_per_second": 0}
CHANNELS = "/doorstep/v1/channels"
SERVED = (200, None)
TOOL = Path(sys.executable).with_name("doorstep-guest")
# A connection with one of these options takes no segment that has a lower hop limit, as if it were behind a router.
LEAST_HOPS = {4: (socket.IPPROTO_IP, 21), 6: (socket.IPPROTO_IPV6, 73)}


# The guards are the same on both drivers.
on_one_driver = pytest.mark.parametrize("shared_site", ["ovs"], indirect=True)


def boot(site, network=None, **details):
    """Return once the guest gets an answer, which may be a refusal."""
    port = site.cloud.boot(network or site.cloud.network(), **details)
    first_answer(port)
    return port


def first_answer(port, path=META_DATA):
    with port.guest.impatient():
        return wait_until(lambda: port.guest.first_answer(path, timeout=30, connect_timeout=0.1), "an answer", 60)


def set_policy(site, port, **keys):
    port.policy = keys
    site.cloud.save(port)
    wait_until(lambda: site.doorstep.own_policy(port.id) == keys, "the policy", 60)


def outcome(guest, path=META_DATA, method="GET", headers=None, **options):
    answer = guest.request(path, method, headers=headers, timeout=30, **options)
    return answer.status, refuser(answer)


def raw_outcome(guest, request):
    with guest.connect(timeout=30) as connection:
        connection.sendall(request.encode() + b"\r\nUser-Agent: test\r\n\r\n")
        return int(connection.recv(12)[9:])


def booted_at(site, port):
    return site.port_report(port)["metadata_policy"]["booted_at"]


def wait_out_window(port):
    wait_until(lambda: outcome(port.guest, USER_DATA)[0] != 200, "the boot window to close", 60, interval=0.1)


def test_a_container_keeps_meta_data_and_loses_secrets(site):
    site.nova.script = lambda received: (200, {}, b"body of " + received.path.encode())
    port = boot(site, policy={"hop_limit": 1})
    guest, pod = port.guest, guest_setups.add_pod(port.guest, masquerade=True)
    forwarded = frames.forwarded(site.host.directory)
    assert guest.request(USER_DATA, timeout=30).status == 200
    assert frames.forwarded(site.host.directory) == forwarded

    asked = site.nova.requests
    for path, method in ((USER_DATA, "GET"), (PASSWORD, "POST"), (TOKEN_PATH, "PUT")):
        assert outcome(pod, path, method, {TTL: "60"}) == (403, "hop_limit")
    assert (outcome(pod), site.nova.requests) == (SERVED, asked + 1)

    # A container can hide that it is forwarded, but the answer does not reach it.
    pod.run("sysctl", "net.ipv4.ip_default_ttl=65")
    with contextlib.closing(Wiretap(guest)) as outer, contextlib.closing(Wiretap(pod)) as inner:
        client = pod.http(timeout=30)
        client.request("GET", META_DATA)
        assert client.getresponse().read() == b"body of " + META_DATA.encode()
        # A harmless request behind the secret one must not lift the limit from what is sent again.
        client.sock.sendall(b"".join(f"GET {each} HTTP/1.1\r\n\r\n".encode() for each in (USER_DATA, META_DATA)))
        wait_until(lambda: len(outer.hop_limits(b"body of " + USER_DATA.encode())) >= 3, "retransmissions", 60)
        assert set(outer.hop_limits(b"body of " + USER_DATA.encode())) == {1}
        assert inner.hop_limits(b"body of " + META_DATA.encode())
        assert not inner.hop_limits(b"body of " + USER_DATA.encode())
        client.close()
    wait_until(lambda: frames.forwarded(site.host.directory) > forwarded, "the switch to count the container")
    assert "forwarded requests" in site.doorstep.command("trace", port.id).stdout

    set_policy(site, port, hop_limit=2)
    for first_limit, expected in ((64, 200), (128, 200), (63, 403), (127, 403)):
        pod.run("sysctl", f"net.ipv4.ip_default_ttl={first_limit}")
        assert pod.request(USER_DATA, timeout=30).status == expected


def test_a_second_nic_or_another_projects_network_loosens_nothing(site):
    cloud = site.cloud
    try:
        site.doorstep.configure({"metadata_policy": {"refuse_proxied": True, "hop_limit": 5, "enforced": "Hop-Limit"}})
        port = boot(site, policy={"user_data": "boot", "boot_seconds": 1})
        shared = cloud.network("10.5.0.0/24", project_id="another", policy={"refuse_proxied": False})
        second = boot(site, shared, instance_id=port.instance_id, policy={"hop_limit": 0})
        wait_out_window(second)
        wait_until(lambda: outcome(second.guest, headers={"Via": "a"}) == (403, "refuse_proxied"), "the host's keys")
        shown = site.doorstep.command("trace", second.id, check=True).stdout
        assert "refuse_proxied=true (host: another project's network cannot loosen it)" in shown
        assert "hop_limit=5 (host: the host enforces it, so the port cannot loosen it)" in shown
        assert f"user_data=boot (port: the VM's port {port.id} is the strictest)" in shown
    finally:
        site.doorstep.configure({"metadata_policy": {"refuse_proxied": False, "hop_limit": 0, "enforced": ""}})
    wait_until(lambda: outcome(second.guest, headers={"Via": "a"}) == SERVED, "the host's keys to go")


@pytest.mark.core
@pytest.mark.parametrize("family", [4, 6])
def test_secrets_leave_with_the_hop_limit_by_every_way(site, family):
    site.nova.script = lambda received: (200, {}, b"body")
    port = boot(site, policy={"hop_limit": 1})
    guest = port.guest

    def hops(path, method="GET", **options):
        tap.forget()
        assert outcome(guest, path, method, {TTL: "60"}, family=family, **options) == SERVED
        return set(tap.hop_limits(b" 200 OK"))

    with contextlib.closing(Wiretap(guest)) as tap:
        assert hops(META_DATA) == hops(CHANNELS) == {64}
        assert hops(USER_DATA) == hops(TOKEN_PATH, "PUT") == {1}
        with guest.connect(family=family, timeout=30) as behind_a_router:
            behind_a_router.setsockopt(*LEAST_HOPS[family], 2)
            behind_a_router.sendall(f"GET {USER_DATA} HTTP/1.0\r\nUser-Agent: test\r\n\r\n".encode())
            tap.forget()
            # HAProxy has closed its socket by now, and the kernel sends these by itself.
            wait_until(lambda: len(tap.hop_limits(b" 200 OK")) >= 3, "retransmissions", 60)
            assert set(tap.hop_limits(b" 200 OK")) == {1}
            behind_a_router.setsockopt(*LEAST_HOPS[family], 0)
            while behind_a_router.recv(4096):
                pass
        for limit in (63, 0, 3):
            set_policy(site, port, hop_limit=limit)
            assert hops(USER_DATA) == {limit or 64}
        # The request now misses the port's own flows.
        guest_setups.move_to_bridge(guest, guest_setups.made_up_mac(), via=port.network.next_hop)
        if site.cloud.ovn:
            # OVN would deliver no advertisement to the bridge's MAC.
            guest.run("ip", "neighbour", "replace", METADATA[6], "lladdr", port.network.metadata_mac, "dev", "br0")
        assert hops(USER_DATA, source=port.addresses[family == 6]) == {3}


@on_one_driver
def test_proxied_requests_and_foreign_names_are_refused(site):
    port = boot(site, policy={"refuse_proxied": True})
    guest, refused = port.guest, (403, "refuse_proxied")
    for header in ("X-Forwarded-For", "forwarded", "VIA"):
        for path in (META_DATA, CHANNELS):
            assert outcome(guest, path, headers={header: "192.0.2.1"}) == refused
    assert outcome(guest, headers={"Via": ""}) == refused
    own = "169.254.169.254", "169.254.169.254:80", "[fe80::a9fe:a9fe]", "[FE80:0::A9FE:A9FE%25ens3.7]:80", ""
    assert {outcome(guest, headers={"Host": each}) for each in own} == {SERVED}
    assert outcome(guest, family=6) == SERVED
    foreign = "example.org", "169.254.169.254.example.org", "2852039166", "metadata.internal"
    assert {outcome(guest, headers={"Host": each}) for each in foreign} == {refused}
    assert raw_outcome(guest, f"GET {META_DATA} HTTP/1.0") == 200
    assert raw_outcome(guest, f"GET http://169.254.169.254{META_DATA} HTTP/1.0") == 200
    assert raw_outcome(guest, f"GET http://example.org{META_DATA} HTTP/1.0") == 403
    # HAProxy itself refuses some of these, depending on its version.
    for hosts in (f"example.org\r\nHost: {own[0]}", f"{own[0]}\r\nHost: example.org", f"example.org, {own[0]}"):
        assert raw_outcome(guest, f"GET {META_DATA} HTTP/1.1\r\nHost: {hosts}") in (400, 403)

    reloads = site.haproxy_reloads()
    site.doorstep.configure({"metadata_policy": {"aliases": "Metadata.Internal. , other"}})
    wait_until(lambda: outcome(guest, headers={"Host": "metadata.internal"}) == SERVED, "the alias", 60)
    assert outcome(guest, headers={"Host": "METADATA.internal.:80"}) == SERVED
    assert outcome(guest, headers={"Host": "a.metadata.internal"}) == refused
    assert site.haproxy_reloads() == reloads


@pytest.mark.core
@on_one_driver
def test_tokens_behave_as_on_aws(site):
    port, other = boot(site, policy={"tokens": "required"}), boot(site)
    guest, refused = port.guest, (401, "tokens")
    issued = guest.request(TOKEN_PATH, "PUT", headers={TTL: "21600"}, timeout=30)
    assert (issued.status, issued.headers[TTL]) == (200, "21600")
    token = {TOKEN: issued.text}
    for path in (META_DATA, "/", "/latest/meta-data/", CHANNELS):
        assert (outcome(guest, path), outcome(guest, path, headers=token, family=6)) == (refused, SERVED)
    assert 21000 < int(guest.request(META_DATA, headers=token, timeout=30).headers[TTL]) <= 21600
    assert not site.nova.received[-1].header(TOKEN)

    for ttl in ({}, *({TTL: each} for each in ("0", "21601", "-1", "1.5", "ten", "", "5, 6", "9" * 30))):
        assert outcome(guest, TOKEN_PATH, "PUT", ttl) == (400, None), ttl
    assert outcome(guest, TOKEN_PATH, headers={TTL: "60"}) == (405, None)
    assert outcome(other.guest, TOKEN_PATH, "PUT", {TTL: "60", "X-Forwarded-For": "a"}) == (403, "refuse_proxied")

    expiry, _, mac = issued.text.partition(".")
    forged = f"{int(expiry) + 1}.{mac}", f"{expiry}.{mac[:-1]}", f"{expiry}.", expiry, f"{issued.text}.0", "bogus"
    for each in (*forged, token_of(other.guest)[TOKEN]):
        assert outcome(guest, headers={TOKEN: each}) == refused, each
    assert outcome(other.guest, headers=token) == refused
    # This is what a client has when it took an error for its token.
    for no_token in ("", "404 Not Found"):
        assert outcome(other.guest, headers={TOKEN: no_token}) == SERVED
        assert outcome(guest, headers={TOKEN: no_token}) == refused
    pretender = boot(site, instance_id=port.instance_id, project_id="another", vouched=False)
    assert outcome(guest, headers=token_of(pretender.guest)) == refused

    brief = token_of(guest, seconds=1)
    wait_until(lambda: outcome(guest, headers=brief) == refused, "the token to expire", 60, interval=0.1)
    with contextlib.closing(guest.http(timeout=30)) as kept:
        for headers, status in ((token, 200), ({}, 401), (token, 200)):
            kept.request("GET", META_DATA, headers=headers)
            response = kept.getresponse()
            assert (response.status, bool(response.read())) == (status, True)
    assert guest.run(TOOL, "channels").returncode == 0


@on_one_driver
def test_a_token_outlasts_a_rotation_of_the_secret(site):
    guest = boot(site, policy={"tokens": "required"}).guest
    before, signed = token_of(guest), signature("next", site.report()["ports"][0]["instance_id"])
    try:
        site.doorstep.configure(second_shared_secret="next")
        wait_until(
            lambda: signed.encode() in site.state.read("responder.v1.jsonl") and site.report()["in_sync"], "it", 60
        )
        during = token_of(guest)
        assert outcome(guest, CHANNELS, headers=before) == outcome(guest, CHANNELS, headers=during) == SERVED
        site.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": "next"}}, second_shared_secret="")
        wait_until(lambda: outcome(guest, CHANNELS, headers=before)[0] == 401, "the old secret to go", 60)
        assert outcome(guest, CHANNELS, headers=during) == SERVED
    finally:
        site.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET}}, second_shared_secret="")
    wait_until(lambda: outcome(guest, headers=before) == SERVED, "the first secret", 60)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@on_one_driver
def test_a_restart_of_the_responder_fails_no_request_of_a_guarded_guest(site, number):
    port, stopping = boot(site, policy={"refuse_proxied": True}), threading.Event()

    def keep_asking(method, path):
        statuses, client = set(), None
        while not stopping.is_set():
            client = client if client and client.sock else port.guest.http(timeout=30)
            client.request(method, path, b"x" if method == "POST" else None, {TTL: "60"})
            with client.getresponse() as response:
                statuses.add(response.read() and response.status)
        return statuses

    with ThreadPoolExecutor(6) as pool:
        kinds = [("GET", META_DATA)] * 4 + [("PUT", TOKEN_PATH), ("POST", PASSWORD)]
        askers = [pool.submit(keep_asking, *each) for each in kinds]
        try:
            for _ in range(8):
                asked = site.nova.requests
                wait_until(lambda asked=asked: site.nova.requests > asked + 50, "requests to be served", 60)
                kill(pid := site.pids("responder")[0], number)
                wait_until(lambda pid=pid: has_ended(pid), "the responder to end")
        finally:
            stopping.set()
    assert [each.result() for each in askers] == [{200}] * 6


@on_one_driver
def test_a_guest_cannot_pass_itself_off_to_the_responder(site):
    port, victim = boot(site, policy={"enabled": False}), boot(site)
    key = site.haproxy.ask(f"@1 get map slots.map {site.port_report(victim)['slots'][victim.addresses[0]]}").split("|")[
        4
    ]
    for forged in ({"X-Doorstep-Guest": key}, {"Connection": "X-Doorstep-Source"}, {"Upgrade": "websocket"}):
        assert outcome(port.guest, headers=forged) == (403, "enabled")
    assert raw_outcome(victim.guest, "CONNECT 169.254.169.254:80 HTTP/1.1\r\nHost: 169.254.169.254:80") == 405


def test_the_port_overrides_its_network_and_that_the_host(site):
    reloads = site.haproxy_reloads()
    network = site.cloud.network(policy={"enabled": False, "hop_limit": 5})
    port = site.cloud.boot(network, policy={"hop_limit": 2})
    assert refuser(first_answer(port)) == "enabled"
    assert outcome(port.guest, TOKEN_PATH, "PUT", {TTL: "60"}) == (403, "enabled")
    assert outcome(port.guest, CHANNELS) == SERVED
    try:
        site.doorstep.configure({"metadata_policy": {"tokens": " Required "}})
        wait_until(lambda: outcome(port.guest, CHANNELS) == (401, "tokens"), "the host's policy", 60)
        assert outcome(port.guest, CHANNELS, headers=token_of(port.guest)) == SERVED
        shown = site.doorstep.command("trace", port.id, check=True).stdout
        expected = (
            "enabled=false (network)",
            "hop_limit=2 (port)",
            "tokens=required (host)",
            "user_data=always (default)",
        )
        assert all(each in shown for each in expected), shown
        set_policy(site, port, enabled=True, tokens="optional")
        assert outcome(port.guest) == SERVED
    finally:
        site.doorstep.configure({"metadata_policy": {"tokens": "optional"}})
    neighbour = boot(site, network)
    wait_until(lambda: outcome(neighbour.guest, CHANNELS) == SERVED, "the host's policy to go", 60)
    assert outcome(neighbour.guest) == (403, "enabled")
    assert site.haproxy_reloads() == reloads


def test_the_boot_window_opens_only_for_a_boot(site):
    cloud, closed = site.cloud, (403, "user_data")
    network = cloud.network(policy={"user_data": "boot", "tokens": "after_boot"})
    port = boot(site, network)
    token, opened = token_of(port.guest), booted_at(site, port)
    assert outcome(port.guest, USER_DATA) == SERVED
    set_policy(site, port, boot_seconds=1)
    wait_out_window(port)
    assert outcome(port.guest) == (401, "tokens")
    assert outcome(port.guest, USER_DATA, headers=token) == closed
    assert outcome(port.guest, headers=token) == SERVED

    site.doorstep.stop(signal.SIGKILL)
    site.doorstep.start()
    assert outcome(port.guest, USER_DATA, headers=token) == closed
    set_policy(site, port, boot_seconds=900)
    assert booted_at(site, port) == opened

    # Neither a restart of the switch nor the loss of the agent's folder is a boot.
    faults.restart_as_ovs_ctl(site)
    with stopped_agent(site):
        shutil.rmtree(site.state.stored)
    wait_until(lambda: site.is_ready(port), "the port", 60)
    assert booted_at(site, port) == opened

    second = cloud.port(network, instance_id=port.instance_id)
    cloud.plug(second, Guest(site.host, second.mac, second.cidrs, beside=port.guest))
    wait_until(lambda: site.is_ready(second), "the second NIC", 60)
    assert booted_at(site, second) == opened

    # Nova's hard reboot and rebuild. The agent sees only the result.
    site.doorstep.stop()
    guests = {each: each.guest for each in (port, second)}
    for each in guests:
        cloud.unplug(each)
    for each, guest in guests.items():
        cloud.plug(each, guest)
    site.doorstep.start()
    wait_until(lambda: site.is_ready(port) and site.is_ready(second), "both NICs", 60)
    assert booted_at(site, port) == booted_at(site, second) > opened
    assert first_answer(port, USER_DATA).status == 200


def test_a_live_migration_keeps_tokens_and_the_window(site):
    cloud, target = site.cloud, site.cloud.add_host()
    there = cloud.doorstep(target, nova=site.nova)
    port = boot(site, policy={"user_data": "boot", "tokens": "after_boot"})
    token = token_of(port.guest)
    assert outcome(port.guest, USER_DATA) == SERVED

    def is_ready_there():
        return any(each["ready"] for each in there.report()["ports"])

    source, port.arriving, opened = port.guest, True, booted_at(site, port)
    port.created_at = int(time.time() - lease.now() + opened)
    if cloud.ovn:
        cloud.ovn.nbctl("--wait=sb", *cloud.bind_words(port, site.host, target))
    cloud.plug(port, cloud.guest_for(port, target))
    wait_until(is_ready_there, "the port on its new host", 60)
    assert outcome(source, USER_DATA) == SERVED
    site.host.vsctl("del-port", source.tap)
    port.arriving = False
    cloud.bind(port, target) if cloud.ovn else cloud.save(port)

    assert first_answer(port, USER_DATA).status == 200
    assert abs(there.port(port.id)["metadata_policy"]["booted_at"] - opened) <= 2
    port.policy = port.policy | {"boot_seconds": 1}
    cloud.save(port)
    wait_out_window(port)
    assert outcome(port.guest, headers=token) == SERVED
    assert outcome(port.guest, USER_DATA, headers=token) == (403, "user_data")
    there.stop()


@on_one_driver
def test_the_counters_and_the_log_say_what_a_guard_would_stop(site):
    log, reloads = site.lab.directory / "access.log", site.haproxy_reloads()
    site.doorstep.configure({"metadata_policy": {"audit": True}}, access_log=log)
    wait_until(lambda: (site.haproxy_reloads() or 0) > reloads, "the access log", 60)
    port = boot(site, policy={"boot_seconds": 1})
    guest, token = port.guest, token_of(port.guest)
    wait_until(lambda: lease.now() > booted_at(site, port) + 2, "the boot window to close", interval=0.2)

    def counts():
        metrics = site.host.run("curl", "-sf", "http://127.0.0.1:9469/metrics").stdout
        found = re.findall(r'^doorstep_policy_(\w+)_requests_total\{\w+="(.*)"\} (\d+)', metrics, re.MULTILINE)
        assert "doorstep_forwarded_connections_total" in metrics
        assert len(found) == len(Guard) + len(AUDITED)
        return {f"{kind} {name}": int(count) for kind, name, count in found}

    before = counts()
    assert outcome(guest, "/first", headers=token) == SERVED
    assert outcome(guest, "/second", headers={"Via": "a", **token}) == SERVED
    assert outcome(guest_setups.add_pod(guest, masquerade=True), "/third/user_data") == SERVED
    set_policy(site, port, boot_seconds=1, user_data="boot")
    assert outcome(guest, "/fourth/user_data") == (403, "user_data")
    grown = {name: count - before[name] for name, count in counts().items() if count != before[name]}
    assert grown == {f"would_stop {each}": 1 for each in AUDITED} | {"refused user_data": 1}

    wait_until(lambda: "/fourth" in log.read_text(), "the log", 60)
    assert re.findall(r'path="?/(?:first|second|third|fourth).* (refused=.*)', log.read_text()) == [
        "refused=- would_stop=-",
        "refused=- would_stop=refuse_proxied",
        "refused=- would_stop=tokens:required,tokens:after_boot,user_data:boot,hop_limit",
        "refused=user_data would_stop=-",
    ]
    assert token[TOKEN].partition(".")[2] not in log.read_text() + site.logs()
