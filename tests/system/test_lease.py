"""Nothing new is served on an identity that the agent has not just vouched for. Requests wait instead."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from doorstep.common.contracts import lease
from doorstep.health import probe
from lab import faults, succession
from lab.backends import Echo
from lab.churn import ABSENCES, frozen_agent, killed_agent, stopped_agent, wait_out_handover
from lab.deployment import Deployment
from lab.system import has_ended, kill, wait_until
from lab.traffic import META_DATA, PASSWORD
from lab.upstream import Upstream
from tests.system.support import echoes, is_silent, only_ovs, reaches, read_exactly, udp, wait_reaches, who

CASES = [("in the same place", each) for each in ABSENCES]
CASES += zip(list(succession.WAYS)[1:], ["killed", "frozen"] * 3, strict=True)


def wait_lapsed(site):
    wait_until(lambda: not site.haproxy.has_lease(), "the lease to end")


def wait_for_waits(site, count):
    wait_until(lambda: site.lease_waits() >= count, "the requests to wait")


def stays_leased(site, port, seconds=3):
    """The guest is answered all the time, and for longer than any one lease lasts."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert who(port.guest) == port.instance_id


@pytest.mark.parametrize(("way", "absence"), CASES)
def test_a_successor_never_gets_its_predecessors_data(site, way, absence):
    result = succession.succeed(site, succession.WAYS[way], ABSENCES[absence])
    assert result.wrong == []
    assert result.answers >= (way != "as a subport")
    # Without the lease, such a request would have been answered as the old VM's.
    assert result.reached or "lost" in way or absence == "restarting" or ("stranger" in way and site.cloud.ovn)


def test_what_a_successor_sent_while_it_waited_is_never_passed_on_in_the_old_name(site):
    stream, datagrams, web = Echo(site.lab), Echo(site.lab), Upstream(site.lab)
    old = succession.numbered_guest(site)
    own = {"networks": [old.network.id]}
    site.set_channels(
        stream={"protocol": "tcp", "port": 7, "backends": [stream], **own},
        datagrams={"protocol": "udp", "port": 7, "backends": [datagrams], **own},
        web={"protocol": "http", "port": 81, "backends": [f"{web.address}:{web.port}"], **own},
    )
    kept, flow, posts = old.guest.http(), udp(old.guest, 7), []
    assert echoes(flow, b"old")
    site.nova.script = web.script = lambda received: posts.append(received.method) if received.body else None
    with killed_agent(site):
        new, left_at = succession.same_place(site, old)
        wait_out_handover(left_at)
        waits, clients = site.lease_waits(), [kept, new.guest.http(), new.guest.http(81)]
        for client in clients:
            client.request("POST", PASSWORD, b"new")
        with new.guest.connect(7) as connection:
            connection.sendall(b"new")
        flow.send(b"new")
        wait_for_waits(site, waits + 4)
    site.wait_served(new)
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        wait_reaches(new.guest, 7, kind=kind)
    assert (posts, b"new" in stream.heard, b"new" in datagrams.heard) == ([], False, False)
    site.cloud.destroy(new)


@pytest.mark.core
def test_requests_wait_and_no_byte_is_lost(site):
    port, backend, web = site.boot(), Echo(site.lab), Upstream(site.lab)
    own, upload = {"networks": [port.network.id]}, os.urandom(2**20)
    site.set_channels(
        stream={"protocol": "tcp", "port": 7, "backends": [backend], **own},
        datagrams={"protocol": "udp", "port": 7, "backends": [backend], **own},
        web={"protocol": "http", "port": 81, "backends": [f"{web.address}:{web.port}"], **own},
    )
    web.script = lambda _: (200, {}, b"web")

    def sends_and_closes_its_half(number, data):
        with port.guest.connect(number, timeout=60) as connection, ThreadPoolExecutor(1) as beside:
            beside.submit(lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR)))
            return read_exactly(connection, 2 * len(upload))

    opened = port.guest.connect(7)
    assert echoes(opened)
    with ThreadPoolExecutor(5) as pool, udp(port.guest, 7, timeout=60) as flow:
        with stopped_agent(site):
            wait_lapsed(site)
            waits = site.lease_waits()
            metadata = pool.submit(who, port.guest, timeout=60)
            page = pool.submit(port.guest.request, "/", port=81, timeout=60)
            script = pool.submit(sends_and_closes_its_half, 80, f"GET {META_DATA} HTTP/1.0\r\n\r\n".encode())
            short, long = (pool.submit(sends_and_closes_its_half, 7, data) for data in (b"short", upload))
            for number in range(20):
                flow.send(bytes([number]))
            wait_for_waits(site, waits + 5)
            assert echoes(opened)
            assert "guests_waiting" in site.doorstep.command("status").stdout
            assert "Broken at lease" in site.doorstep.command("trace", port.id).stdout
            assert not any(each.done() for each in (metadata, page, script, short, long))
            assert bytes([19]) not in backend.heard
        assert (metadata.result(), page.result().text) == (port.instance_id, "web")
        assert port.instance_id.encode() in script.result()
        assert (short.result(), long.result()) == (b"short", upload)
        assert [flow.recv(1)[0] for _ in range(20)] == list(range(20))
    wait_until(lambda: site.doorstep.status()["healthy"], "the host to be healthy")


def test_a_channel_for_everyone_that_names_no_caller_needs_no_lease(site):
    port, backend = site.boot(), Echo(site.lab)
    usual = {"backends": [backend], "networks": ["*"]}
    kinds = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
    site.set_channels(
        **{f"{name}-open": {"protocol": name, "port": 7, **usual} for name in kinds},
        **{f"{name}-named": {"protocol": name, "port": 8, "proxy_protocol": True, **usual} for name in kinds},
    )
    api = {"shared": {"port": 9, "projects": ["*"]}, "offered": {"port": 10}}
    common = {"protocol": "tcp", "backends": [str(backend)]}
    site.cloud.publish_channels({name: {"name": name, **common, **keys} for name, keys in api.items()})
    port.network.api_channels = tuple(api)
    site.cloud.save_network(port.network)
    services = [(number, kind) for number in (7, 8) for kind in kinds.values()]
    services += [(number, socket.SOCK_STREAM) for number in (9, 10)]
    for number, kind in services:
        wait_reaches(port.guest, number, kind=kind)
    with stopped_agent(site):
        wait_lapsed(site)
        assert [number for number, kind in services if reaches(port.guest, number, kind, timeout=2)] == [7, 7, 9]
    site.cloud.publish_channels({})


@only_ovs
def test_a_request_that_has_waited_in_vain_gets_503(site):
    port = site.boot()
    with stopped_agent(site):
        wait_lapsed(site)
        started = time.monotonic()
        answer = port.guest.request(META_DATA, timeout=120)
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    assert time.monotonic() - started > lease.WAIT_SECONDS - 1


@only_ovs
def test_a_renewal_that_a_frozen_haproxy_reads_late_is_worth_nothing(site):
    old = succession.numbered_guest(site)
    worker = site.haproxy.processes().current
    with frozen_agent(site):
        kill(worker, signal.SIGSTOP)
        new, left_at = succession.same_place(site, old)
        wait_out_handover(left_at)
        client = new.guest.http(timeout=1)
        client.request("GET", META_DATA)
        kill(worker, signal.SIGCONT)
        with pytest.raises(TimeoutError):
            client.getresponse()
    site.cloud.destroy(new)


def test_a_local_database_that_is_down_does_not_end_the_lease(site):
    """The userspace datapath forwards nothing meanwhile, so no guest can show it."""
    site.boot()
    site.host.ovsdb_server.stop()
    try:
        with pytest.raises(TimeoutError):
            wait_until(lambda: not probe.has_lease(site.haproxy, is_expected=True), "the lease to end", 4)
    finally:
        faults.restart_local_database(site)


def test_a_local_database_that_is_only_out_of_reach_ends_it(lab):
    site = Deployment(lab, "ovs", start=False)
    remote = "Open_vSwitch", ".", "manager_options"
    site.host.vsctl("set-manager", "ptcp:6640:127.0.0.1")
    site.doorstep.configure({"ovs": {"ovsdb_connection": "tcp:127.0.0.1:6640"}})
    site.doorstep.start()
    site.boot()
    site.host.vsctl("clear", *remote)
    wait_lapsed(site)
    assert "guests_waiting" in site.doorstep.command("status").stdout


@pytest.mark.parametrize(("driver", "leave"), [("ovs", "unplug"), ("ovn", "delete")])
def test_a_long_reconcile_keeps_the_lease_but_only_until_a_guest_leaves(lab, driver, leave):
    """An admin can delete a port that is still plugged, which only the Southbound database then shows."""
    site = Deployment(lab, driver, start=False)
    gate, slow = lab.directory / "gate", lab.folder("bin") / "ovs-ofctl"
    wait = f"while [ -e {gate} ]; do echo >{gate}; sleep 0.1; done"
    slow.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("ovs-ofctl")} "$@"')
    slow.chmod(0o755)
    site.doorstep.start(env={"PATH": f"{slow.parent}:{os.environ['PATH']}"})
    stays, leaves = site.boot(), site.boot()
    gate.touch()
    arrives = site.cloud.boot(stays.network)
    wait_until(gate.read_text, "the reconcile to be held up")
    stays_leased(site, stays)
    getattr(site.cloud, leave)(leaves)
    wait_lapsed(site)
    wait_until(lambda: gate.unlink(missing_ok=True) or site.is_ready(arrives), "the reconcile to end")
    assert who(stays.guest) == stays.instance_id


@only_ovs
def test_a_clock_that_is_stepped_back_brings_no_lease_back(site):
    port = site.boot()
    with stopped_agent(site):
        wait_lapsed(site)
        # This is what the last renewal would look like, two seconds after which the clock comes to it again.
        site.haproxy.ask(f"@1 set table lease key {lease.beat() + round(2 / lease.BEAT_SECONDS)} data.gpc0 1")
        assert port.guest.answer_or_none(timeout=4) is None


def test_renewals_change_nothing_in_the_switch(site):
    port = site.boot()

    def state():
        flows = site.host.ofctl("--no-stats", "dump-flows", "br-doorstep", "table=0")
        return flows, site.host.vsctl("list", "Port")

    before = state()
    stays_leased(site, port, 2)
    assert state() == before


def test_flows_that_are_restored_over_a_running_agents_are_replaced(site):
    """They are as many as the right ones, since one VM has left and another has come."""
    for is_announced in (True, False):
        old = site.boot()
        # ovn-controller would not notice the same done to its own flows.
        saved = faults.save_flows(site, ["br-doorstep"] if site.cloud.ovn else ())
        site.cloud.destroy(old)
        new = site.boot(old.network)
        if is_announced:
            faults.restart_as_ovs_ctl(site, saved=saved, meanwhile=lambda new=new: site.doorstep.wait_ready(new.id))
        else:
            site.host.run("sh", "-c", saved, check=False)
        # The audit of all flows would take up to 30 s.
        wait_until(lambda new=new: new.mac in "".join(site.flows()), "the new guest's flows", 10)
        assert new.instance_id in new.guest.wait_served(META_DATA, 60).text


def test_an_agent_ends_whatever_else_an_earlier_release_left_running(site):
    mark = {"DOORSTEP_SERVICE": f"tripwires {site.state.usual}"}
    with stopped_agent(site):
        keeper = site.host.daemon("keeper", "sleep", "600", env=mark)
        words = "type=internal", 'external_ids:"doorstep:owner"=1'
        site.host.vsctl("add-port", "br-doorstep", "ds-trip-40000", "--", "set", "Interface", "ds-trip-40000", *words)
    wait_until(lambda: has_ended(keeper.pid), "the process to be ended")
    assert "ds-trip" not in site.host.vsctl("list-ports", "br-doorstep")


@pytest.fixture
def cut_off(lab):
    """Gives a site, its way to the Southbound database, and a block in which its agent loses that and its folder."""
    site = Deployment(lab, "ovn", start=False)
    ovn, path = site.cloud.ovn, lab.directory / "relay.sock"
    relay = lab.daemon("relay", "ovsdb-server", f"--remote=punix:{path}", f"relay:OVN_Southbound:{ovn.sb}", env=ovn.env)
    site.doorstep.configure({"ovn": {"ovn_sb_connection": f"unix:{path}"}})
    site.doorstep.start()

    @contextlib.contextmanager
    def agent_away():
        relay.stop()
        site.doorstep.stop(signal.SIGKILL)
        (site.state.path / "report.v1.json").unlink(missing_ok=True)
        yield
        site.doorstep.start(wait=False)

    return site, relay, agent_away


def test_with_no_southbound_database_an_agent_serves_just_the_guests_that_are_still_plugged(cut_off):
    site, relay, agent_away = cut_off
    stays, leaves, old = site.boot(), site.boot(), succession.numbered_guest(site)
    subports = [site.cloud.add_subport(each, site.cloud.network(), 5) for each in (stays, old)]
    wait_until(lambda: all(map(site.is_ready, subports)), "the subports")
    with agent_away():
        heir, left_at = succession.same_place(site, old)
        wait_out_handover(left_at)
        waiting = heir.guest.http(timeout=1)
        waiting.request("GET", META_DATA)
    assert who(stays.guest, timeout=60) == stays.instance_id
    with pytest.raises(TimeoutError):
        waiting.getresponse()
    assert is_silent(heir.guest)
    assert [each.mac in "".join(site.flows()) for each in subports] == [True, False]
    assert old.instance_id not in site.haproxy.ask("@1 show map slots.map")
    site.cloud.unplug(leaves)
    wait_until(lambda: leaves.mac not in "".join(site.flows()), "the flows to go")
    stays_leased(site, stays)
    relay.start()
    assert json.loads(heir.guest.wait_served(META_DATA).body)["uuid"] == heir.instance_id


def test_only_the_southbound_database_vouches_for_an_identity_with_no_interface(cut_off):
    site, relay, _ = cut_off
    site.doorstep.configure(subport_identity="parent")
    parent = site.boot()
    subport = site.cloud.add_subport(parent, site.cloud.network(), 5)
    wait_until(lambda: site.port_report(subport).get("instance_id"), "the subport")
    relay.stop()
    site.wait_skipped(subport, "Southbound database that vouches for it is away")
    assert who(parent.guest) == parent.instance_id
    relay.start()
    wait_until(lambda: site.is_ready(subport), "the subport to be served again")
