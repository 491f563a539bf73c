"""Any of Doorstep's processes can die, and its state can be lost, without a guest failing."""

import os
import re
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.agent import COMMAND, Doorstep
from lab.backends import Echo
from lab.deployment import Deployment
from lab.host import Host
from lab.system import has_ended, kill, run, wait_until
from lab.traffic import Poller
from tests.system.support import echoes, is_silent, reaches, wait_reaches, who


def slots(site):
    return {port["port_id"]: port["slots"] for port in site.report()["ports"]}


def open_echo(site, **more):
    site.set_channels(echo={"protocol": "tcp", "port": 7, "backends": [Echo(site.lab)], "networks": ["*"]}, **more)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.core)])
def test_a_restart_of_the_agent_fails_no_request_and_moves_nothing(site, number):
    port, leaves = site.boot(), site.boot()
    open_echo(site)
    wait_until(lambda: not site.haproxy.processes().old, "the old worker to leave")
    held = port.guest.connect(7)
    before = slots(site)[port.id], site.pids("haproxy", "responder")
    with Poller(port.guest, port.instance_id) as poller:
        assert site.doorstep.stop(number) == (0 if number == signal.SIGTERM else -number)
        site.cloud.destroy(leaves)
        arrives = site.cloud.boot(port.network)
        wait_until(lambda: not site.haproxy.has_lease(), "the lease to end")
        site.doorstep.start()
        site.wait_served(arrives)
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])
    assert (slots(site)[port.id], site.pids("haproxy", "responder")) == before
    assert leaves.mac not in "".join(site.flows())
    assert echoes(held)


def test_a_new_agent_keeps_flows_that_are_right_and_mends_one_that_was_changed(site):
    port = site.boot()
    site.doorstep.wait_in_sync()
    planned, match = site.flows(), f"ip,nw_src={port.addresses[0]},nw_dst=169.254.169.254"

    def age():
        return float(re.search(r"duration=([\d.]+)", site.host.ofctl("dump-flows", "br-doorstep", match))[1])

    site.doorstep.stop()
    before, stopped_at = age(), time.monotonic()
    site.doorstep.start()
    assert time.monotonic() - stopped_at + before < age() + 0.01

    site.doorstep.stop()
    site.host.ofctl("mod-flows", "br-doorstep", f"{match},actions=drop")
    assert site.flows() != planned
    site.doorstep.start()
    wait_until(lambda: site.flows() == planned, "the flows to be mended", 20)


def test_an_upgrade_replaces_the_responder_and_the_configuration_and_fails_no_request(site):
    port = site.boot()
    site.cloud.add_subport(port, site.cloud.network(), 9)
    before, [responder], reloads = slots(site)[port.id], site.pids("responder"), site.haproxy.processes().reloads
    newer = site.lab.folder(site.lab.unique("release"))
    source = run(sys.executable, "-c", "import doorstep; print(*doorstep.__path__)").stdout.strip()
    shutil.copytree(source, newer / "doorstep")
    for name, old, new in [
        ("_version.py", 'VERSION = "', 'VERSION = "9'),
        ("agent/plan/haproxy/haproxy.cfg.j2", "backlog 4096", "backlog 4097"),
    ]:
        assert old in (newer / "doorstep" / name).read_text()
        (newer / "doorstep" / name).write_text((newer / "doorstep" / name).read_text().replace(old, new))
    with Poller(port.guest, port.instance_id) as poller:
        site.doorstep.stop()
        site.doorstep.start(env={"PYTHONPATH": str(newer)})
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])
    assert site.pids("responder") != [responder]
    assert (slots(site)[port.id], site.haproxy.processes().reloads) == (before, reloads + 1)
    site.doorstep.stop()
    site.doorstep.start()


@pytest.mark.core
def test_while_haproxy_is_dead_guests_see_a_delay_and_no_reset(site):
    port = site.boot()
    site.doorstep.stop()
    processes = site.pids("haproxy")
    kill(processes[0])
    wait_until(lambda: all(map(has_ended, processes)), "the workers to follow their master")
    assert is_silent(port.guest) and is_silent(port.guest, family=6)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(who, port.guest, timeout=120)
        site.doorstep.start()
        assert waiting.result() == port.instance_id


@pytest.mark.parametrize(("program", "which"), [("haproxy", 0), ("haproxy", -1), ("responder", 0)])
def test_a_process_that_dies_is_started_again(site, program, which):
    port = site.boot()
    before = site.pids(program)
    kill(before[which])
    wait_until(lambda: has_ended(before[-1]), "the old process to end")
    assert port.guest.request("/doorstep/v1/channels").status == 200
    assert who(port.guest) == port.instance_id


def test_a_second_agent_refuses_to_start(site):
    same_state = site.doorstep.command("agent")
    elsewhere = site.lab.directory / "elsewhere.ini"
    elsewhere.write_text(f"[DEFAULT]\nstate_path = {site.lab.folder('elsewhere')}\n")
    other_state = site.doorstep.command("agent", "--config-file", elsewhere)
    for done in (same_state, other_state):
        assert done.returncode == 1
        assert "another agent is already running" in done.stderr.splitlines()[-1]
    assert who(site.boot().guest)


@pytest.mark.parametrize("damage", ["deleted", "deleted while running", "corrupt"])
def test_lost_or_corrupt_state_ends_in_a_correct_host(site, damage):
    port = site.boot()
    open_echo(site)
    before = slots(site)[port.id]
    if damage != "deleted while running":
        site.doorstep.stop()
    if damage == "corrupt":
        for path in site.state.path.glob("*"):
            if path.is_file():
                path.write_bytes(os.urandom(300))
        for pid in site.pids():
            kill(pid)
    else:
        site.state.path.rename(doomed := site.state.path.with_suffix(".doomed"))
        shutil.rmtree(doomed)
    if damage != "deleted while running":
        site.doorstep.start()
    wait_until(lambda: site.doorstep.status().get("in_sync"), "the agent")
    site.wait_served(site.boot())
    assert (who(port.guest), slots(site)[port.id]) == (port.instance_id, before)
    wait_reaches(port.guest, 7)
    assert len(site.pids()) == 4


def test_with_a_full_disk_ports_and_revocations_still_apply(lab, driver):
    disk = lab.folder("disk")
    run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk)
    lab.on_close(lambda: run("umount", "--lazy", disk))
    site = Deployment(lab, driver, sections={"DEFAULT": {"state_path": disk}})
    stays, leaves = site.boot(), site.boot()
    open_echo(site)
    run("dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k", check=False)
    site.cloud.destroy(leaves)
    wait_until(lambda: "state_unwritable" in site.troubles(), "the reason")
    arrives = site.boot()
    site.channels_file.write_text(site.channels_file.read_text().replace('["*"]', "[]"))
    wait_until(lambda: not reaches(stays.guest, 7), "the revocation")
    kill(site.pids("haproxy")[0])
    for port in (stays, arrives):
        assert port.instance_id in port.guest.wait_served().text
    assert not reaches(stays.guest, 7)
    (disk / "filler").unlink()
    wait_until(lambda: not site.troubles(), "the trouble to pass")
    on_disk = site.state.read("slots.map").decode()
    assert arrives.instance_id in on_disk and leaves.instance_id not in on_disk


@pytest.mark.parametrize("fault", ["read-only", "no inodes"])
def test_a_state_folder_that_cannot_be_written_costs_only_what_is_stored_there(lab, fault):
    disk = lab.folder("disk")
    run("mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=100,mode=755", "tmpfs", disk)
    lab.on_close(lambda: run("umount", "--lazy", disk))
    site = Deployment(lab, "ovs", sections={"DEFAULT": {"state_path": disk}})
    known = site.boot()
    open_echo(site)
    held, fillers = known.guest.connect(7), [disk / str(number) for number in range(100)]
    if fault == "read-only":
        run("mount", "--bind", "-o", "ro", disk, disk)
    else:
        run("touch", *fillers, check=False)

    def serves_old_and_new_guests():
        for port in (known, site.boot()):
            assert who(port.guest, timeout=60) == port.instance_id
        wait_until(lambda: "state_unwritable" in site.doorstep.command("status").stdout, "the reason")

    serves_old_and_new_guests()
    with Poller(known.guest, known.instance_id, timeout=60) as poller:
        site.doorstep.stop()
        site.doorstep.start(wait=False)
        serves_old_and_new_guests()
    assert (poller.failures, echoes(held)) == ([], True)
    # Only the stored copy has the last good channels.
    site.channels_file.write_text("broken")
    for pid in (dead := site.pids("haproxy")):
        kill(pid)
    wait_until(lambda: all(map(has_ended, dead)) and site.state.path == site.state.spare, "the move")
    serves_old_and_new_guests()
    wait_reaches(known.guest, 7)
    run(*(("umount", "--lazy", disk) if fault == "read-only" else ("rm", "-f", *fillers)))
    site.set_channels()
    wait_until(lambda: site.doorstep.status()["healthy"], "the trouble to pass")
    site.doorstep.command("cleanup", check=True)
    assert not site.state.spare.exists() and not site.pids()


def test_more_udp_channels_than_the_responder_has_descriptors_for_cost_only_those_channels(lab):
    site = Deployment(lab, "ovs", start=False)
    config, backend = ("--config-file", site.doorstep.config_file), Echo(lab)
    site.doorstep.agent = site.host.daemon("doorstep", "prlimit", "--nofile=1024", COMMAND, "agent", *config)
    port = site.boot()
    channel = {"protocol": "udp", "backends": [backend], "networks": ["*"]}
    site.set_channels(**{f"c{number}": {**channel, "port": 1000 + number} for number in range(600)})
    assert port.guest.request("/doorstep/v1/channels").status == 200
    wait_reaches(port.guest, 1000, kind=socket.SOCK_DGRAM)
    assert "'c599' cannot listen: the responder may open too few files" in site.doorstep.command("status").stdout


# Runs the real agent, which kills itself at its Nth action on the host: a program, a socket or a rename.
DIES_AT_STEP = """
import os, sys
from doorstep.cli.main import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    if event in ("subprocess.Popen", "socket.connect", "os.rename") and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


def test_a_kill_at_any_step_of_a_reconcile_ends_in_a_correct_host(lab, driver):
    site = Deployment(lab, driver)
    stays, current = site.boot(), site.boot()
    with Poller(stays.guest, stays.instance_id, timeout=60) as poller:
        site.doorstep.stop()
        for step in range(1, 200):
            # Each run has a port to remove and one to add, and what all the earlier runs left half done.
            site.cloud.destroy(current)
            current = site.cloud.boot(site.cloud.network())
            arguments = ("-c", DIES_AT_STEP, step, "agent", "--config-file", site.doorstep.config_file)
            dying = site.host.daemon("dying", sys.executable, *arguments)
            wait_until(lambda dying=dying, port=current: not dying.running or site.is_ready(port), "the agent")
            answer = current.guest.answer_or_none(timeout=0.05)
            assert answer is None or current.instance_id in answer.text
            if dying.running:
                break
            # The neighbour's request waits meanwhile, and must not be kept for longer than HAProxy would.
            if step % 5 == 0:
                site.doorstep.start()
                poller.wait_for_more(1)
                site.doorstep.stop(signal.SIGKILL)
        else:
            pytest.fail("no run of the agent came through")
        # This run has yet to meet its step.
        dying.stop()
        site.doorstep.start()
    assert step > 10
    assert (poller.failures, poller.wrong) == ([], [])
    site.wait_served(current)
    assert who(current.guest) == current.instance_id

    def host():
        entries = site.state.read("slots.map").decode().split()
        return site.flows(), site.host.vsctl("list-ports", "br-doorstep"), sorted(entries)

    survived = host()
    # Two ports have three slots each, and on the ovs driver each slot has an alias.
    assert len(survived[2]) == 2 * (6 if driver == "ovn" else 12)
    site.doorstep.stop(signal.SIGKILL)
    site.doorstep.start()
    assert host() == survived
    assert site.host.run("ip", "-o", "link").stdout.count(": dso-") == (2 if driver == "ovn" else 0)


@pytest.mark.parametrize(
    ("sections", "path", "words"),
    [
        ({"doorstep": {"metdata_dir": "/x"}}, None, "did you mean 'metadata_dir'"),
        ({"DEFAULT": {"nova_metadata_port": "http"}}, None, "nova_metadata_port"),
        ({"DEFAULT": {"nova_metadata_protocol": "https", "auth_ca_cert": "/no/ca.pem"}}, None, "/no/ca.pem"),
        ({}, "/nonexistent", "haproxy is not on PATH"),
    ],
)
def test_a_wrong_option_or_missing_program_stops_start_up_with_one_line(lab, sections, path, words):
    host = Host(lab)
    doorstep = Doorstep(host, start=False)
    doorstep.configure(sections, **sections.get("doorstep", {}))
    done = host.run(
        COMMAND, "agent", "--config-file", doorstep.config_file, env={"PATH": path} if path else {}, check=False
    )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert words in line
