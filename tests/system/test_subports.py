"""What a subport's own traffic gets."""

import json

from doorstep.common.contracts import records
from lab.backends import Echo
from lab.clouds.base import Port, new_id
from lab.deployment import Deployment
from lab.system import wait_until
from lab.traffic import META_DATA
from tests.system.support import reaches, wait_reaches


def tagged_guests(site, parent, subports):
    """This kernel may lack 8021q, so a bridge adds the tags, as it would for containers in a VM."""
    host = site.host
    if site.cloud.driver == "ovs":
        for subport in subports:
            site.cloud.plug(subport, site.cloud.guest_for(subport), vouched=False)
        site.cloud.plug(parent, site.cloud.guest_for(parent))
        return
    host.add_bridge("br-vm")
    for port in (parent, *subports):
        port.guest = site.cloud.guest_for(port)
        host.vsctl("add-port", "br-vm", port.guest.tap, f"tag={port.vlan or 0}")
    patch = ("type=patch", "options:peer=nic")
    host.vsctl("add-port", "br-vm", "vm-side", "--", "set", "Interface", "vm-side", *patch)
    as_patch = ("--", "set", "Interface", "nic", "type=patch", "options:peer=vm-side")
    host.vsctl(*site.cloud.plug_words(parent, "nic"), *as_patch)


def test_a_subport_gets_its_networks_channels_and_metadata_only_when_allowed(lab, driver):
    site = Deployment(lab, driver)
    parent = site.cloud.port(site.cloud.network())
    own = site.cloud.add_subport(parent, site.cloud.network(), 10, mac=parent.mac)
    foreign = site.cloud.add_subport(parent, site.cloud.network(), 20, project_id="another")
    tagged_guests(site, parent, [own, foreign])
    site.set_channels(echo={"protocol": "tcp", "port": 7, "backends": [Echo(lab)], "networks": [own.network.id]})
    for port in (parent, own, foreign):
        site.wait_served(port)
    wait_reaches(own.guest, 7)
    assert not reaches(parent.guest, 7)
    assert own.guest.request(META_DATA).status == 404
    assert json.loads(own.guest.request("/doorstep/v1/trunks").body) == {"trunks": []}
    site.doorstep.configure(subport_identity="parent")
    assert parent.instance_id in own.guest.wait_served(META_DATA).text
    assert foreign.guest.request(META_DATA).status == 404


def test_a_parent_can_have_4094_subports(lab, driver):
    site = Deployment(lab, driver)
    parent, network = site.boot(), site.cloud.network("10.64.0.0/16")
    parent.subports = [Port(network, network.allocate(), parent=parent, vlan=n, instance_id="") for n in range(1, 4095)]
    site.cloud.save_all([parent, *parent.subports])

    def count():
        answer = parent.guest.answer_or_none("/doorstep/v1/trunks", timeout=5)
        return answer and answer.text.count("segmentation_id")

    wait_until(lambda: count() == 4094, "all subports", 200, 0.5)
    wait_until(lambda: parent.guest.request(META_DATA).text.count("segmentation_id") == 4094, "the merge", 60)


def test_the_trunk_id_is_passed_on_where_neutron_publishes_it(lab):
    site, trunk_id = Deployment(lab, "ovn"), new_id()
    parent = site.boot()
    site.cloud.ovn.nbctl("set", "Logical_Switch_Port", parent.id, f'external_ids:"{records.TRUNK_KEY}"={trunk_id}')
    wait_until(lambda: trunk_id in parent.guest.request("/doorstep/v1/trunks").text, "the trunk ID")
