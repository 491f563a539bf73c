"""`doorstep rehearse`. test_cutover.py runs it beside the stock agents, and test_real_nova.py against Nova."""

import json

import pytest

from doorstep.cli.cutover import units
from doorstep.cli.rehearsal import bypass
from doorstep.cli.rehearsal.dry_plan import DryPlan
from doorstep.common.contracts.identity import signature
from lab.agent import SECRET
from lab.clouds.base import new_id
from lab.deployment import Deployment
from lab.pki import Authority
from lab.upstream import Upstream


def rehearse(site):
    done = site.doorstep.command("rehearse", "--json")
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == (not found["safe"])
    return found | {"ports": {each["port_id"]: (each["served"], each["lost"]) for each in found["ports"]}}


@pytest.mark.parametrize("driver", ["ovn", "ovs"])
def test_each_port_is_judged_and_nothing_is_changed(lab, driver):
    site = Deployment(lab, driver, start=False)
    cloud, network = site.cloud, site.cloud.network()
    plain, no_vm = cloud.boot(network), cloud.boot(network, instance_id="[red]x\x1b[2J", vouched=False)
    subport = cloud.add_subport(plain, cloud.network("10.7.0.0/24"), 7)
    if cloud.ovn:
        cloud.ovn.nbctl("--wait=hv", "sync")

    def footprint():
        records = cloud.ovn and cloud.ovn.sbctl("--columns=external_ids", "list", "Chassis_Private")
        return site.host.vsctl("show"), records, site.doorstep.state_path.exists()

    before = footprint()
    expected = {plain.id: (True, False), no_vm.id: (False, False)} | ({subport.id: (True, False)} if cloud.ovn else {})
    found = rehearse(site)
    assert (found["safe"], found["ports"]) == (True, expected)
    assert footprint() == before

    unknown, port_id = cloud.guest_for(cloud.port(network)), new_id()
    ids = f"external_ids:iface-id={port_id}", f"external_ids:vm-uuid={new_id()}"
    site.host.vsctl("add-port", "br-int", unknown.tap, "--", "set", "Interface", unknown.tap, *ids)
    assert rehearse(site)["ports"] == expected | {port_id: (False, True)}
    shown = site.doorstep.command("rehearse").stdout
    assert shown.startswith(f"Not safe: 1 of {len(expected) + 1} ports")
    assert not any(each in shown for each in ("\x1b", SECRET, signature(SECRET, plain.instance_id)))
    site.host.vsctl("del-port", unknown.tap)

    for status, code in ((404, "nova_refusing"), (301, "nova_refusing"), (500, "nova_failing"), (503, "nova_down")):
        site.nova.fails_with = status
        found = rehearse(site)
        assert ([each["code"] for each in found["troubles"]], found["ports"][plain.id]) == ([code], (True, True))


def test_nova_is_asked_over_tls_as_the_options_say(lab):
    authority = Authority(lab)
    nova = Upstream(lab, tls=authority.server_context(None, clients=authority, address=lab.address))
    site = Deployment(lab, "ovs", nova=nova, start=False)
    certificate, key = authority.issue("host")
    tls = {"nova_metadata_protocol": "https", "nova_client_cert": certificate, "nova_client_priv_key": key}
    site.doorstep.configure({"DEFAULT": tls})
    assert "CERTIFICATE_VERIFY_FAILED" in rehearse(site)["notes"][-1]
    site.doorstep.configure({"DEFAULT": {"auth_ca_cert": authority.file}})
    assert rehearse(site)["safe"]


def test_virtual_functions_are_noticed(tmp_path):
    for name, count in (("eth0", "0\n"), ("eth1", "8\n"), ("eth2", "")):
        (tmp_path / name / "device").mkdir(parents=True)
        (tmp_path / name / "device/sriov_numvfs").write_text(count)
    [note] = bypass.notes(DryPlan("ovs", None, [], []), tmp_path)
    assert "SR-IOV is on for eth1, and" in note and "neutron-metadata-agent" in note


def test_a_unit_that_is_still_enabled_is_found(tmp_path):
    (tmp_path / "multi-user.target.wants").mkdir()
    (tmp_path / "doorstep-proxy.service").touch()
    (tmp_path / "multi-user.target.wants/doorstep-agent.service").symlink_to(tmp_path / "doorstep-proxy.service")
    assert units.enabled(tmp_path) == ["doorstep-agent.service"]
