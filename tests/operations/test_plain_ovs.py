"""A host with Open vSwitch and no OpenStack."""

import json
import re
import sys
from pathlib import Path

import pytest

from doorstep.hypervisor.daemons import Mark
from doorstep.hypervisor.state import StateDirectory
from lab.agent import COMMAND, Doorstep
from lab.guards import token_of
from lab.guest import Guest
from lab.host import Host
from lab.site import Lab
from lab.system import wait_until
from lab.traffic import META_DATA

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def plain():
    with Lab() as lab:
        host = Host(lab)
        host.add_bridge("br0")
        instances = lab.folder("instances")
        for name in ("web1", "web2"):
            (instances / name).mkdir()
            (instances / name / "instance.toml").write_text("")
        yield Doorstep(host, metadata_dir=instances, sections={"DEFAULT": {"metadata_proxy_shared_secret": ""}})


def plug(plain, mac, *cidrs, via=None):
    guest = Guest(plain.host, mac, cidrs, via)
    plain.host.vsctl("add-port", "br0", guest.tap)
    return guest


def add(plain, guest, *words, instance="web1"):
    names = "--instance", instance, "--project", "lab", "--network", "lan"
    return plain.command("port add", guest.tap, *names, "--mac", guest.mac.upper(), "--ip", *guest.cidrs, *words)


def listed(plain):
    return {each["interface"]: each for each in json.loads(plain.command("port list", "--json").stdout)["ports"]}


def test_a_port_is_served_from_add_to_remove(plain):
    guest = plug(plain, "52:54:00:00:00:0a", "192.0.2.10/24", "fd00::10/64", via="192.0.2.1")
    done = add(plain, guest, "--ip", "192.0.2.11/24", "--unused-gateway", "192.0.2.1")
    assert (done.returncode, done.stderr) == (0, "")
    assert [json.loads(guest.request(META_DATA, family=each).body)["uuid"] for each in (4, 6)] == ["web1", "web1"]
    assert listed(plain)[guest.tap]["cidrs"] == ["192.0.2.10/24", "fd00::10/64", "192.0.2.11/24"]
    assert guest.mac in plain.command("port list").stdout
    assert plain.command("status").returncode == plain.command("trace", "web1").returncode == 0

    add(plain, guest, "--unused-gateway", "192.0.2.1", instance="web2")
    assert json.loads(guest.request(META_DATA).body)["uuid"] == "web2"

    for _ in range(2):
        done = plain.command("port remove", guest.tap)
        assert (done.returncode, done.stderr) == (0, "")
    assert guest.answer_or_none() is None
    assert guest.tap not in listed(plain)


def test_a_port_is_added_with_a_policy_and_its_token_outlasts_restarts(plain):
    guest = plug(plain, "52:54:00:00:00:1a", "192.0.2.26/24")
    add(plain, guest, "--metadata-policy", "tokens=required", "Hop-Limit=1")
    assert listed(plain)[guest.tap]["metadata_policy"] == {"hop_limit": 1, "tokens": "required"}
    assert guest.request(META_DATA).status == 401
    token = token_of(guest)
    plain.stop()
    plain.start()
    assert guest.request(META_DATA, headers=token).status == 200
    plain.command("port remove", guest.tap, check=True)


def test_trace_names_a_missing_folder(plain):
    add(plain, plug(plain, "52:54:00:00:00:0b", "192.0.2.12/24"), instance="db1")
    done = plain.command("trace", "192.0.2.12")
    assert done.returncode == 1
    assert re.search(r"BROKEN +metadata_dir .*db1: no such folder", done.stdout)


def test_bad_input_is_refused_in_one_line(plain):
    guest = plug(plain, "52:54:00:00:00:0c", "192.0.2.13/24")
    for words, cause in (
        (["--ip", "192.0.2.999"], "is not an IP address"),
        (["--ip", "0.0.0.0"], "that a guest can have"),
        (["--mac", "01:00:5e:00:00:01"], "not a unicast MAC"),
        (["--instance", "../etc"], "--instance"),
        (["--unused-gateway", "fd00::1"], "--unused-gateway"),
        (["--metadata-policy", "hop_limit=far"], "--metadata-policy: hop_limit must be"),
    ):
        done = add(plain, guest, *words)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert cause in done.stderr
    assert guest.tap not in listed(plain)
    assert "no Open vSwitch bridge has" in plain.command("port remove", "nothing0").stderr
    assert "Doorstep's own" in plain.command("port remove", "ds-gateway").stderr


def test_the_libvirt_hook_with_the_manuals_domain(plain, tmp_path):
    domain = re.search(r"```xml\n(.*?)```", (ROOT / "docs/plain-ovs.md").read_text(), re.DOTALL)[1]
    guest = plug(plain, "52:54:00:12:34:56", "192.0.2.10/24")
    wrapper, hook = plain.directory / "wrapper", tmp_path / "hook"
    wrapper.write_text(f'#!/bin/sh\nexec {COMMAND} "$@" --config-file {plain.config_file}\n')
    wrapper.chmod(0o755)
    hook.write_text((ROOT / "packaging/libvirt/doorstep").read_text().replace("/usr/local/bin/doorstep", str(wrapper)))
    running = domain.replace("</interface>", f'<target dev="{guest.tap}"/></interface>')
    plain.host.run(sys.executable, hook, "web1", "started", "begin", "-", input=running)
    assert json.loads(guest.request(META_DATA).body)["uuid"] == "web1"
    plain.host.vsctl("del-port", guest.tap)
    wait_until(lambda: plain.port(guest.tap) is None, "the record to go with its port")


def test_a_port_can_be_added_before_the_agent_runs_and_cleanup_forgets_it(plain):
    plain.stop()
    guest = plug(plain, "52:54:00:00:00:0d", "192.0.2.14/24")
    done = add(plain, guest)
    assert (done.returncode, "once the agent runs" in done.stderr) == (0, True)
    plain.start()
    guest.wait_served()
    plain.command("cleanup", check=True)
    assert listed(plain) == {}
    plain.start()


def test_a_guest_posts_one_password_and_only_it_and_the_operator_read_it(plain):
    guest, other = plug(plain, "52:54:00:00:00:2a", "192.0.2.42/24"), plug(plain, "52:54:00:00:00:2b", "192.0.2.43/24")
    add(plain, guest)
    add(plain, other, instance="web2")
    path = "/openstack/2013-04-04/password"

    def post(body, path=path):
        return guest.request(path, "POST", body).status

    assert (guest.request(path).body, plain.command("password show", "web1").returncode) == (b"", 1)
    assert [post(b"x" * 1021), post(b""), post(b"x", "/openstack/1999-01-01/password")] == [400, 200, 404]
    assert [post(b"x", META_DATA), guest.request(path, "PUT", b"x").status] == [405, 405]
    assert [post(b"c2VjcmV0\x1b[2J\xff"), post(b"second", "/openstack//latest/./password/")] == [200, 409]
    assert (guest.request(path).body, other.request(path).body) == (b"c2VjcmV0\x1b[2J\xff", b"")
    assert plain.command("password show", "web1").stdout == "c2VjcmV0\\x1b[2J\ufffd\n"
    assert plain.command("password show", "../agent.lock").returncode == 1

    # It outlives the responder.
    Mark("responder", StateDirectory(plain.state_path)).end_processes()
    assert guest.wait_served(path, 60, timeout=10).body == b"c2VjcmV0\x1b[2J\xff"
    assert plain.command("password clear", "web1").returncode == 0
    assert post(b"x" * 1020) == 200
    assert not any("c2VjcmV0" in log.read_text() for log in (plain.agent.log, *plain.state_path.glob("*/*.log")))
    for each in (guest, other):
        plain.host.vsctl("del-port", each.tap)
