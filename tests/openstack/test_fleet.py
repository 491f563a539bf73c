"""The fleet view, from real agents through real Neutron to the real client, on both drivers."""

import json
import signal

import pytest

from doorstep.common.contracts.host_record import HOST_KEY
from lab.agent import SECRET
from lab.openstack.rest import ApiError
from tests.openstack.cloud import CHANNEL, OPEN, echo, echo_backend, eventually


def shown(cloud, *fields):
    host = cloud.admin.show("doorstep_host", cloud.host.name)
    return tuple(host[field] for field in fields)


def openstack(cloud, *words, client=None):
    return json.loads(cloud.neutron.openstack(client or cloud.admin, "network", *words, "-f", "json").stdout)


@pytest.fixture
def host_alone(cloud):
    """Other tests leave channels whose backends do not exist, and guests that may use them."""
    for channel in cloud.admin.list(CHANNEL):
        cloud.admin.update(CHANNEL, channel["id"], shared=False, projects=[])
        cloud.admin.delete(CHANNEL, channel["id"])
    yield
    cloud.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET}})
    if not cloud.doorstep.agent.running:
        cloud.doorstep.start()


def test_health_and_channels_are_followed_through_a_stop(cloud, host_alone):
    tenant, doorstep, name = cloud.neutron.client(), cloud.doorstep, cloud.host.name
    channel = cloud.channel(backends=[echo_backend(cloud.lab)], shared=True)
    network = tenant.network("10.0.0.0/24", **{OPEN: [channel["id"]]})
    vm = cloud.boot(tenant, network)
    eventually(lambda: shown(cloud, "state", "channels", "troubles"), ("healthy", "current", []), 90)

    unservable = cloud.channel(protocol="http", signing_key="absent.key")
    eventually(lambda: shown(cloud, "state", "channels"), ("unhealthy", "current"))
    details = openstack(cloud, "channel", "show", unservable["name"])
    assert any(line.startswith(f"{name}: ") and "absent.key" in line for line in details["host_reasons"])
    assert details["hosts_failing"] >= 1
    assert "absent.key" in openstack(cloud, "doorstep", "host", "show", name)["troubles"][0]
    cloud.admin.delete(CHANNEL, unservable["id"])
    resolver = cloud.admin.create(CHANNEL, name="resolver", protocol="dns", port=53, announce=True)
    eventually(lambda: shown(cloud, "state", "channels", "announces"), ("healthy", "current", ["resolver"]))
    cloud.admin.delete(CHANNEL, resolver["id"])
    eventually(lambda: shown(cloud, "state", "channels", "announces"), ("healthy", "current", []))

    def is_pending():
        return name in [each["host"] for each in cloud.admin.show("doorstep_channel_state", channel["id"])["pending"]]

    assert not is_pending()
    doorstep.stop(signal.SIGKILL)
    if cloud.ovn:
        # This stands for two listings, which Neutron keeps 37 s apart.
        cloud.ovn.nbctl("--wait=sb", "sync")
        cloud.ovn.nbctl("--wait=sb", "sync")
    eventually(lambda: shown(cloud, "state", "channels"), ("stopped", "current"))
    tenant.update("network", network["id"], **{OPEN: []})
    assert echo(vm.guest, channel) == b"hello"
    assert is_pending()
    behind = openstack(cloud, "doorstep", "host", "list", "--behind", "--state", "stopped")
    assert [each["Ready"] > 0 for each in behind if each["Host"] == name] == [True]

    doorstep.start()
    eventually(lambda: shown(cloud, "state", "channels"), ("healthy", "current"))
    assert echo(vm.guest, channel) == b""


def test_neutrons_agent_list_agrees_with_status(ovn_cloud):
    cloud, tenant = ovn_cloud, ovn_cloud.neutron.client()
    vm = cloud.boot(tenant, tenant.network("10.0.0.0/24"))

    def alive():
        agents = cloud.admin.list("agent", host=cloud.host.name)
        return {each["binary"]: each["alive"] for each in agents}, shown(cloud, "state")[0]

    def expected(is_alive, state):
        return {"ovn-controller": True, "neutron-ovn-metadata-agent": is_alive}, state

    eventually(alive, expected(True, "healthy"))
    cloud.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": "wrong"}})
    try:
        eventually(lambda: vm.guest.request("/openstack").status, 403)
        eventually(alive, expected(False, "unhealthy"), 120)
    finally:
        cloud.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": SECRET}})
    eventually(alive, expected(True, "healthy"))
    cloud.doorstep.stop()
    try:
        eventually(alive, expected(False, "stopped"), 120)
    finally:
        cloud.doorstep.start()
    eventually(alive, expected(True, "healthy"))


def test_only_admins_see_hosts_and_a_bad_record_is_one_hosts_fault(ovn_cloud):
    cloud, tenant = ovn_cloud, ovn_cloud.neutron.client()
    channel = cloud.channel(shared=True)
    network = tenant.network(**{OPEN: [channel["id"]]})
    details = openstack(cloud, "channel", "show", channel["name"], client=tenant)
    assert (details["networks"], "hosts_pending" in details) == ([network["id"]], False)
    for client, method, path, status in (
        (tenant, "GET", "doorstep-hosts", 403),
        (tenant, "GET", "doorstep-hosts/any", 403),
        (tenant, "GET", f"doorstep-channel-states/{channel['id']}", 403),
        (cloud.admin, "GET", "doorstep-hosts/nobody", 404),
        (cloud.admin, "GET", "doorstep-channel-states/nothing", 404),
        (cloud.admin, "DELETE", "doorstep-hosts/any", 405),
        (cloud.admin, "GET", "doorstep-channel-states", 405),
    ):
        with pytest.raises(ApiError) as refusal:
            client.call(method, path)
        assert (path, refusal.value.status) == (path, status)

    rows = {"bad.example.org": [f'external_ids:"{HOST_KEY}"=nonsense'], "stock.example.org": []}

    def listed():
        return [each["state"] for each in cloud.admin.list("doorstep_host") if each["host"] in rows]

    keys = [cloud.ovn.sbctl("create", "Chassis_Private", f"name={name}", *ids) for name, ids in rows.items()]
    try:
        eventually(listed, ["unreadable", "unreported"])
        assert "is not JSON" in cloud.admin.show("doorstep_host", "bad.example.org")["troubles"][0]["message"]
        assert cloud.doorstep.agent.running
        eventually(lambda: shown(cloud, "metadata_policy"), ("enforced",))
        lax = {each["Host"]: each["Policy"] for each in openstack(cloud, "doorstep", "host", "list", "--no-policy")}
        assert [lax.get(name) for name in (*rows, cloud.host.name)] == ["unknown", "unsupported", None]
    finally:
        cloud.ovn.sbctl("destroy", "Chassis_Private", *keys)
