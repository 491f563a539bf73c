"""Each step is broken in turn, and both `status` and `trace` must name it."""

import json
import signal

import pytest

from doorstep.common.contracts.identity import signature
from doorstep.common.contracts.records import STEERING_COOKIE
from lab.agent import SECRET
from lab.backends import Echo
from lab.system import kill, wait_until
from tests.system.support import only_ovn


def troubles(site):
    done = site.doorstep.command("status", "--json")
    found = {each["code"]: each["message"] for each in json.loads(done.stdout)["troubles"]}
    assert not found or done.returncode == 1
    return found


def last_step(site, *words):
    done = site.doorstep.command("trace", "--json", *(words or [site.port.id]))
    assert done.stdout, done.stderr
    [trace] = json.loads(done.stdout)["traces"]
    step = trace["steps"][-1]
    assert done.returncode == (0 if step["ok"] else 1)
    assert step["ok"] or step["remedy"]
    return step


def broken(site, *words):
    step = last_step(site, *words)
    return None if step["ok"] else step["name"]


def test_a_healthy_host_says_so_and_shows_no_secret(site):
    status, trace = site.doorstep.command("status"), site.doorstep.command("trace", site.port.instance_id.upper())
    assert (status.returncode, trace.returncode) == (0, 0), status.stdout + trace.stdout
    assert status.stdout.startswith("Healthy")
    assert all(each in status.stdout for each in (site.port.id, site.port.network.id, f"{site.nova.port} up"))
    assert trace.stdout.endswith("Every step works.\n")
    shown = status.stdout + trace.stdout + json.dumps(site.doorstep.status())
    assert SECRET not in shown
    assert signature(SECRET, site.port.instance_id) not in shown


def test_trace_finds_a_guest_by_address_and_follows_ipv6(site):
    port = site.boot(site.cloud.network("fd00:77::/64"))
    assert last_step(site, "FD00:77:0::5")["name"] == "nova"
    assert broken(site, port.id) is None
    assert broken(site, "203.0.113.9") == "interface"
    site.cloud.destroy(port)


def test_a_tenants_bad_device_id_is_shown_as_text_and_leaves_the_host_healthy(site):
    port = site.cloud.boot(site.port.network, instance_id="[red]x\x1b[2J", vouched=False)
    site.wait_skipped(port, "is not a UUID")
    status, trace = site.doorstep.command("status"), site.doorstep.command("trace", port.id)
    assert status.returncode == 0
    assert "BROKEN  binding" in trace.stdout
    for shown in (status.stdout, trace.stdout):
        assert r"[red]x\x1b[2J" in shown
        assert "\x1b" not in shown
    site.cloud.destroy(port)


def test_an_interface_that_is_down_or_unbound(site):
    guest = site.cloud.guest_for(site.cloud.port(site.port.network))
    site.host.vsctl("add-port", "br-int", guest.tap)
    assert broken(site, guest.tap) == "binding"
    site.host.run("ip", "link", "set", guest.tap, "down")
    wait_until(lambda: broken(site, guest.tap) == "interface", "the link to show as down")
    site.host.vsctl("del-port", guest.tap)


def test_with_the_agent_stopped_each_lost_part_is_named(site):
    site.doorstep.wait_ready(site.port.id)
    report = site.port_report(site.port)
    site.doorstep.stop()
    wait_until(lambda: list(troubles(site)) == ["agent_down", "guests_waiting"], "the lease to end")
    assert broken(site) == "lease"

    # From the far end back, so that each fault is the first on the way.
    site.haproxy.ask(f"@1 del map slots.map {report['slots'][site.port.addresses[0]]}")
    assert "identity_missing" in troubles(site)
    assert broken(site) == "slot"

    for pid in site.pids("haproxy", "responder"):
        kill(pid)
    wait_until(lambda: not site.pids("haproxy", "responder"), "the services to end")
    assert {"haproxy", "responder"} <= troubles(site).keys()
    assert not site.doorstep.port(site.port.id)["ready"]
    assert broken(site) == "haproxy"

    site.host.ofctl("del-flows", "br-doorstep", f"ip,nw_dst={report['slots'][site.port.addresses[0]]}")
    assert broken(site) == "reply"
    site.host.ofctl("del-flows", "br-doorstep")
    assert broken(site) == "flows"
    site.host.vsctl("del-port", report["attachment"]["outer"])
    assert broken(site) == "attachment"


def test_missing_flows_make_a_port_unready(site):
    site.doorstep.stop()
    if site.cloud.driver == "ovs":
        site.host.ofctl("del-flows", "br-int", f"cookie={STEERING_COOKIE:#x}/-1,ip")
    else:
        site.host.ofctl("del-flows", "br-doorstep", "ip")
    assert "flows_missing" in troubles(site)
    assert "flows are missing" in site.doorstep.port(site.port.id)["reason"]
    assert broken(site) == "flows"


@only_ovn
def test_a_killed_agent_has_left_its_report(site):
    port = site.boot(site.port.network)
    wait_until(lambda: port.id.encode() in site.state.read("report.v1.json"), "the report to be saved")
    site.doorstep.stop(signal.SIGKILL)
    assert site.doorstep.port(port.id)["instance_id"] == port.instance_id
    site.cloud.destroy(port)


@only_ovn
def test_a_responder_that_haproxy_cannot_reach_is_no_healthy_one(site):
    path = site.state.path / "jail/documents.sock"
    moved = path.rename(path.with_suffix(".moved"))
    assert list(troubles(site)) == ["responder"]
    moved.rename(path)


@only_ovn
def test_novas_faults_are_told_apart(site):
    site.nova.secret = "another"
    assert list(troubles(site)) == ["wrong_secret"]
    assert "metadata_proxy_shared_secret" in last_step(site)["remedy"]
    site.nova.secret = SECRET
    site.nova.stop()
    assert list(troubles(site)) == ["nova_down"]
    assert "does not answer" in last_step(site)["finding"]
    site.nova.start()


@only_ovn
@pytest.mark.parametrize(("checks_signature", "words"), [(True, "has no instance"), (False, "ignores the signed")])
def test_a_404_from_nova_is_explained(site, monkeypatch, checks_signature, words):
    usual = site.nova._answer

    def without_instances(received):
        status, headers, body = usual(received)
        return 403 if status == 403 and checks_signature else 404, headers, body

    monkeypatch.setattr(site.nova, "_answer", without_instances)
    assert words in last_step(site)["finding"]


@only_ovn
def test_a_blocking_security_group_is_named(site):
    port, nbctl = site.boot(), site.cloud.ovn.nbctl
    nbctl("set", "Logical_Switch_Port", port.id, 'external_ids:"neutron:security_group_ids"=sg-web')
    nbctl("pg-add", "neutron_pg_drop", port.id)
    for direction, side in (("from-lport", "inport"), ("to-lport", "outport")):
        nbctl("--wait=hv", "acl-add", "neutron_pg_drop", direction, 1001, f"{side} == @neutron_pg_drop && ip", "drop")
    step = last_step(site, port.id)
    assert step["name"] == "security group"
    assert "sg-web" in step["finding"]
    assert "inport == @neutron_pg_drop && ip" in step["finding"]
    assert "egress rule" in step["remedy"]
    assert port.guest.answer_or_none() is None

    egress = "neutron_pg_drop", "from-lport", 1002, "inport == @neutron_pg_drop && ip4"
    nbctl("--wait=hv", "acl-add", *egress, "allow-stateless")
    step = last_step(site, port.id)
    assert "ingress rule" in step["remedy"]
    assert "outport == @neutron_pg_drop && ip" in step["finding"]
    assert port.guest.answer_or_none() is None

    nbctl("acl-del", *egress)
    nbctl("--wait=hv", "acl-add", *egress, "allow-related")
    assert broken(site, port.id) is None
    port.guest.wait_served()

    match = f'inport == "{port.id}" && tcp.dst == 80'
    for options, verdict in (([], "reject"), (["--apply-after-lb"], "drop")):
        nbctl("--wait=hv", *options, "acl-add", "neutron_pg_drop", "from-lport", 1003, match, verdict)
        assert match in last_step(site, port.id)["finding"]
        nbctl("acl-del", "neutron_pg_drop", "from-lport", 1003, match)
    site.cloud.destroy(port)


@only_ovn
def test_a_subport_is_followed_through_its_parent(site):
    parent = site.boot()
    subport = site.cloud.add_subport(parent, site.cloud.network("10.7.0.0/24"), 7)
    site.doorstep.wait_ready(subport.id)
    wait_until(lambda: "belongs to no instance" in last_step(site, subport.id)["finding"], "the subport's trace")
    assert broken(site, parent.id) is None
    site.cloud.remove_subport(subport)
    site.cloud.destroy(parent)


@only_ovn
def test_a_database_that_is_away(site):
    site.cloud.ovn.sb_server.stop()
    wait_until(lambda: "southbound_away" in troubles(site), "the trouble to show")
    assert site.doorstep.port(site.port.id)["ready"]
    site.cloud.ovn.sb_server.start()


@only_ovn
def test_channels_and_their_backends(site):
    backend = Echo(site.lab)
    common = {"port": 1688, "backends": [str(backend)], "networks": [site.port.network.id]}
    site.set_channels(
        licence={"protocol": "tcp", **common},
        time={"protocol": "udp", **common},
        closed={"protocol": "tcp", **common, "port": 1689, "networks": []},
    )
    assert f"{backend} up" in site.doorstep.command("status").stdout
    for name, step in (("licence", None), ("time", None), ("closed", "grant")):
        assert broken(site, site.port.id, "--channel", name) == step
    assert "did you mean 'licence'" in site.doorstep.command("trace", site.port.id, "--channel", "license").stderr

    backend.stop()
    wait_until(lambda: broken(site, site.port.id, "--channel", "licence") == "backends", "the backend to be down", 40)
    assert "channel_down" in troubles(site)

    site.channels_file.write_text("[channels.licence]\nprotocl = 'tcp'\n")
    wait_until(lambda: "channels_file_refused" in troubles(site), "the file to be refused")
    site.set_channels()
