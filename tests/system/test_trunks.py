"""Guests learn of their subports, and of nobody else's."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from doorstep.hypervisor.responder_control import counters
from lab.churn import agent_that_only_renews
from lab.system import kill, wait_until
from lab.traffic import META_DATA

TRUNKS = "/doorstep/v1/trunks"
NETWORK_DATA = "/openstack/latest/network_data.json"
OPTIONS = {"long_polls_per_port": 2}


def vlans(answer):
    trunks = json.loads(answer.body)["trunks"]
    return {t["port_id"]: [s["segmentation_id"] for s in t["trunk_details"]["sub_ports"]] for t in trunks}


def with_subport(site, parent, vlan=100, **details):
    subport = site.cloud.add_subport(parent, site.cloud.network("10.5.0.0/24", mtu=1400), vlan, **details)
    wait_until(lambda: vlan in vlans(parent.guest.request(TRUNKS)).get(parent.id, ()), "the subport", 60)
    # The responder learns first, and HAProxy's route follows.
    wait_until(lambda: site.port_report(parent)["subports"] == len(parent.subports), "the route", 60)
    return subport


def wait_for_waiters(site, count):
    wait_until(lambda: counters(site.state).waiting == count, f"{count} waiting requests")


@pytest.mark.core
def test_trunk_details_are_served_and_merged_into_every_meta_data(site):
    parent = site.boot()
    assert json.loads(parent.guest.request(TRUNKS).body) == {"trunks": []}
    subport = with_subport(site, parent, mac=parent.mac)
    details = {"port_id": subport.id, "mac_address": parent.mac, "segmentation_type": "vlan", "segmentation_id": 100}
    details |= {"network_id": subport.network.id, "cidrs": subport.cidrs, "mtu": 1400}
    entry = {
        "mac_address": parent.mac,
        "port_id": parent.id,
        "trunk_details": {"trunk_id": None, "sub_ports": [details]},
    }
    assert json.loads(parent.guest.request(TRUNKS, family=6).body) == {"trunks": [entry]}
    for path in (META_DATA, "/openstack/2012-08-10/meta_data.json", "/openstack/x/../latest//meta%5Fdata.json/"):
        document = json.loads(parent.guest.request(path).body)
        assert json.loads(document["meta"].pop(f"trunk_details::{parent.mac}")) == entry
        assert document == {"uuid": parent.instance_id, "project_id": parent.project_id, "meta": {}}


def test_a_waiting_guest_learns_of_each_change_and_misses_none(site):
    parent = site.boot()
    with ThreadPoolExecutor() as pool:

        def after(change, etag):
            waiting = pool.submit(parent.guest.request, f"{TRUNKS}?wait_for_change=true&last_etag={etag}", timeout=30)
            wait_for_waiters(site, 1)
            return change(), waiting.result()

        empty = parent.guest.request(TRUNKS)
        network = site.cloud.network("10.5.0.0/24")
        subport, added = after(lambda: site.cloud.add_subport(parent, network, 5), empty.headers["ETag"])
        assert vlans(added) == {parent.id: [5]}
        subport.cidrs = ["10.5.0.77/24"]
        _, changed = after(lambda: [site.cloud.save(each) for each in (subport, parent)], added.headers["ETag"][1:-1])
        assert "10.5.0.77/24" in changed.text
        _, removed = after(lambda: site.cloud.remove_subport(subport), changed.headers["ETag"])
        assert removed.body == empty.body
    late = parent.guest.request(f"{TRUNKS}?wait_for_change=true&last_etag={changed.headers['ETag']}&timeout_sec=60")
    assert late.body == empty.body
    timed_out = parent.guest.request(f"{TRUNKS}?wait_for_change=true&last_etag={empty.headers['ETag']}&timeout_sec=1")
    assert (timed_out.status, timed_out.body) == (200, empty.body)
    assert parent.guest.request(f"{TRUNKS}?wait_for_change=true&timeout_sec=soon").status == 400


def test_a_port_at_its_limit_of_waiting_requests_loses_the_oldest(site):
    parent = site.boot()
    clients = [parent.guest.http(family=family) for family in (4, 6, 4)]
    for count, client in enumerate(clients, 1):
        client.request("GET", f"{TRUNKS}?wait_for_change=true")
        wait_for_waiters(site, min(count, 2))
    assert clients[0].getresponse().status == 429
    assert parent.guest.request(TRUNKS).status == 200
    with_subport(site, parent)
    assert [client.getresponse().status for client in clients[1:]] == [200, 200]
    wait_for_waiters(site, 0)


def test_every_nic_of_the_vm_sees_its_trunks_but_a_forged_device_id_sees_none(site):
    parent = site.boot()
    with_subport(site, parent)
    other_nic = site.boot(instance_id=parent.instance_id)
    forger = site.boot(instance_id=parent.instance_id, vouched=False)
    assert vlans(other_nic.guest.request(TRUNKS)) == {parent.id: [100]}
    assert "trunk_details" in other_nic.guest.request(META_DATA).text
    assert vlans(forger.guest.request(TRUNKS)) == {}
    assert "trunk_details" not in forger.guest.request(META_DATA).text


def test_vlan_links_follow_the_instances_choice(site):
    parent = site.boot()
    with_subport(site, parent)
    link = {"id": "tap0", "type": "ovs", "vif_id": parent.id, "ethernet_mac_address": parent.mac, "mtu": 1500}
    plain = json.dumps({"links": [link], "networks": [], "services": []}).encode()
    meta = {}
    site.nova.script = lambda r: (200, {}, plain if "network" in r.path else json.dumps({"meta": meta}).encode())
    assert parent.guest.request(NETWORK_DATA).body == plain
    meta["doorstep:trunk_links"] = "true"
    links = json.loads(parent.guest.request(NETWORK_DATA).body)["links"]
    assert [(each["type"], each.get("vlan_id")) for each in links] == [("ovs", None), ("vlan", 100)]
    site.nova.script = lambda received: received.path != "/" and (404, {}, b"no such instance")
    assert parent.guest.request(META_DATA).status == 404


def test_without_the_responder_trunk_guests_are_held_and_others_are_served(site):
    parent, ordinary = site.boot(), site.boot()
    with_subport(site, parent)
    with ThreadPoolExecutor() as pool:
        with agent_that_only_renews(site):
            [responder] = site.pids("responder")
            kill(responder)
            refused = pool.submit(parent.guest.request, META_DATA, timeout=30)
            assert ordinary.guest.request(META_DATA).status == 200
            assert parent.guest.request("/openstack/latest/user_data").status == 200
            assert (refused.result().status, refused.result().headers["Retry-After"]) == (503, "1")
            held = pool.submit(parent.guest.request, META_DATA, timeout=30)
        assert "trunk_details" in held.result().text
