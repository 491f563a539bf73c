"""Metadata policies from the API and the `openstack` command, all the way to guests, on both drivers."""

import json

import pytest

from doorstep.common.contracts.certificates import written_time
from doorstep.common.contracts.guards import LONG_AGO
from doorstep.common.contracts.records import POLICY_KEY
from lab.guards import refuser
from lab.guest import Guest
from lab.openstack.ovs_agent import plug
from lab.openstack.rest import ApiError
from lab.system import wait_until
from lab.traffic import META_DATA
from tests.openstack.cloud import eventually, facts_of, stored

POLICY = "metadata_policy"


def guard_of(guest):
    return refuser(guest.request(META_DATA, timeout=60))


def test_a_policy_is_there_for_the_first_request_and_changes_live(cloud):
    tenant = cloud.neutron.client()
    network = tenant.network("10.0.0.0/24", **{POLICY: {"enabled": False}})
    own = {POLICY: {"enabled": True, "tokens": "required"}}
    ports = tenant.call("POST", "ports", {"ports": [{"network_id": network["id"], **each} for each in ({}, own)]})[
        "ports"
    ]
    assert [each[POLICY] for each in ports] == [{}, own[POLICY]]

    guests = []
    for port, guard in zip(ports, ("enabled", "tokens"), strict=True):
        port = cloud.neutron.bind(port, cloud.host, cloud.nova.add_instance(project_id=tenant.project_id).id)
        guests.append(guest := Guest(cloud.host, port["mac_address"], tenant.cidrs(port)))
        with guest.impatient():
            plug(guest, port)
            first = wait_until(lambda g=guest: g.answer_or_none(timeout=60, connect_timeout=0.05), "an answer", 120)
        assert refuser(first) == guard

    tenant.update("network", network["id"], **{POLICY: None})
    eventually(lambda: guard_of(guests[0]), None)
    assert guard_of(guests[1]) == "tokens"
    for value, guard in (({"enabled": False}, "enabled"), ({"tokens": "required"}, "tokens"), ({}, None)):
        assert tenant.update("port", ports[0]["id"], **{POLICY: value})[POLICY] == value
        eventually(lambda: guard_of(guests[0]), guard)
    eventually(lambda: cloud.admin.show("doorstep_host", cloud.host.name)[POLICY], "enforced", 90)


def test_a_northbound_row_is_born_with_its_policy(ovn_cloud):
    tenant, ovn = ovn_cloud.neutron.client(), ovn_cloud.ovn
    network = tenant.network(**{POLICY: {"hop_limit": 61}})
    port = tenant.create("port", network_id=network["id"], **{POLICY: {"hop_limit": 62}})
    [metadata_port] = ovn_cloud.admin.list("port", network_id=network["id"], device_owner="network:distributed")
    # The database's file has one line for each transaction.
    [file] = ovn_cloud.lab.directory.rglob("*nb*.db")
    for each, limit in ((metadata_port, 61), (port, 62)):
        born = next(line for line in file.read_text().splitlines() if f'"name":"{each["id"]}"' in line)
        assert f'hop_limit\\":{limit}' in born

    def record():
        return stored(ovn.nbctl, "Logical_Switch_Port", port["id"], "external_ids", POLICY_KEY)

    written = record()
    ovn.nbctl("remove", "Logical_Switch_Port", port["id"], "external_ids", f'"{POLICY_KEY}"')
    eventually(record, written)


def test_only_a_network_of_the_ports_own_project_loosens_the_hosts_keys(cloud):
    owner, stranger = cloud.neutron.client(), cloud.neutron.client()
    network = owner.network("10.0.0.0/24", **{POLICY: {"identity": "containers"}})
    share = {"object_type": "network", "action": "access_as_shared", "target_tenant": stranger.project_id}
    owner.call("POST", "rbac-policies", {"rbac_policy": {"object_id": network["id"], **share}})
    for tenant, expected in ((owner, "containers"), (stranger, "vm")):
        port = tenant.create("port", network_id=network["id"])
        port = cloud.neutron.bind(port, cloud.host, cloud.nova.add_instance(project_id=tenant.project_id).id)
        plug(Guest(cloud.host, port["mac_address"], owner.cidrs(port)), port)
        wait_until(lambda p=port: (cloud.doorstep.port(p["id"]) or {}).get("ready"), "the port", 120, interval=0.5)
        assert cloud.doorstep.port(port["id"])[POLICY]["choices"]["identity"][0] == expected


def test_a_host_knows_a_port_that_comes_by_live_migration(cloud):
    tenant, source = cloud.neutron.client(), cloud.add_host() if cloud.ovn else None
    port = tenant.create("port", network_id=tenant.network("10.0.0.0/24")["id"])
    instance = cloud.nova.add_instance(project_id=tenant.project_id)
    leaving = {"binding:host_id": source.name if source else "elsewhere", "device_owner": "compute:nova"}
    service = cloud.neutron.client("admin", ("admin", "service", "member", "reader"))
    service.update("port", port["id"], device_id=instance.id, **leaving)
    service.update("port", port["id"], **{"binding:profile": {"migrating_to": cloud.host.name}})
    switch_port = plug(Guest(cloud.host, port["mac_address"], tenant.cidrs(port)), port)
    try:
        wait_until(lambda: (cloud.doorstep.port(port["id"]) or {}).get("ready"), "the port", 120, interval=0.5)
        assert cloud.doorstep.port(port["id"])[POLICY]["booted_at"] is not None
        if cloud.ovn:
            assert cloud.doorstep.port(port["id"])[POLICY]["booted_at"] == LONG_AGO
        else:
            facts = facts_of(cloud.host, switch_port)
            assert (facts.arriving, written_time(facts.created_at)) == (True, port["created_at"])
    finally:
        cloud.host.vsctl("del-port", switch_port)


@pytest.mark.parametrize("kind", ["network", "port"])
def test_the_api_checks_the_value_and_the_owner(ovn_cloud, kind):
    tenant, stranger = ovn_cloud.neutron.client(), ovn_cloud.neutron.client()
    network = tenant.network()
    owner = network if kind == "network" else tenant.create("port", network_id=network["id"])
    assert owner[POLICY] == {}
    wrong = {
        "hop_limit must be a whole number from 0 to 64, not 65": {"hop_limit": 65},
        "tokens must be optional, required or after_boot, not '%(x)s'": {"tokens": "%(x)s"},
        "'aliases' is no key": {"aliases": ["a"]},
        "'off' must be KEY=VALUE": "off",
        "is not an object": ["off"],
    }
    for words, value in wrong.items():
        with pytest.raises(ApiError) as refusal:
            tenant.update(kind, owner["id"], **{POLICY: value})
        assert (refusal.value.status, words in refusal.value.message) == (400, True), refusal.value.message

    for value, kept in (({"Hop-Limit": " 1"}, {"hop_limit": 1}), ("hop_limit=2, ", {"hop_limit": 2}), (None, {})):
        changed = tenant.update(kind, owner["id"], **{POLICY: value})
        assert changed["revision_number"] > owner["revision_number"]
        owner = tenant.update(kind, owner["id"], name="renamed")
        assert changed[POLICY] == owner[POLICY] == tenant.list(kind, id=owner["id"])[0][POLICY] == kept

    ovn_cloud.admin.update("network", network["id"], shared=True)
    for other in (stranger, ovn_cloud.neutron.client(tenant.project_id, ("reader",))):
        with pytest.raises(ApiError) as refusal:
            other.update(kind, owner["id"], **{POLICY: {"enabled": False}})
        assert refusal.value.status in (403, 404)
    guests_port = stranger.create("port", network_id=network["id"], **{POLICY: {"enabled": False}})
    stranger.delete("port", guests_port["id"])
    tenant.update(kind, owner["id"], **{POLICY: {"enabled": False}})
    ovn_cloud.admin.update("network", network["id"], shared=False)
    tenant.delete(kind, owner["id"])


def test_the_command_sets_unsets_and_shows(ovn_cloud):
    tenant = ovn_cloud.neutron.client()
    network = tenant.network(name="private", **{POLICY: {"hop_limit": 1}})
    tenant.create("port", network_id=network["id"], name="web", **{POLICY: {"hop_limit": 2, "enabled": True}})

    def openstack(line):
        return ovn_cloud.neutron.openstack(tenant, "network", "metadata", "policy", *line.split()).stdout

    openstack("set --network private tokens=after_boot enabled=false")
    openstack("unset --port web hop_limit")
    shown = {row["Key"]: (row["Value"], row["From"]) for row in json.loads(openstack("show --port web -f json"))}
    assert shown == dict.fromkeys(("refuse_proxied", "user_data", "boot_seconds", "identity"), (None, "host")) | {
        "enabled": (True, "port"),
        "hop_limit": (1, "network"),
        "tokens": ("after_boot", "network"),
    }
    same_vm = {"device_id": "one", "device_owner": "compute:nova"}
    second = tenant.create("port", network_id=tenant.network()["id"], **same_vm, **{POLICY: {"tokens": "required"}})
    tenant.update("port", tenant.list("port", name="web")[0]["id"], **same_vm)
    [tokens] = [row for row in json.loads(openstack("show --port web -f json")) if row["Key"] == "tokens"]
    assert (tokens["Value"], second["id"] in tokens["Why"]) == ("required", True)
