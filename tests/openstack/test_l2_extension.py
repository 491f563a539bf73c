"""The facts that the L2 extension leaves in a host's OVSDB, under the real OVS agent, with no Doorstep."""

import uuid

import pytest

from doorstep.common.contracts import records
from lab.guest import Guest
from lab.openstack.ovs_agent import plug
from lab.system import wait_until
from tests.openstack.cloud import OPEN, eventually, facts_of, stored


@pytest.fixture(scope="module")
def host(ovs_cloud):
    host = ovs_cloud.add_host(
        firewall="noop",
        sections={"doorstep_extension": {"ready_timeout": 1}, "ovs": {"bridge_mappings": "physical:br-ex"}},
    )
    yield host
    ovs_cloud.agents[host].stop()


@pytest.fixture
def tenant(ovs_cloud):
    return ovs_cloud.neutron.client()


@pytest.fixture
def attach(ovs_cloud, host, tenant):
    def attach(network, **fields):
        """Returns the bound port, and a function that reads its facts."""
        port = tenant.create("port", network_id=network["id"], **fields)
        port = ovs_cloud.neutron.bind(port, host, str(uuid.uuid4()))
        name = plug(Guest(host, port["mac_address"], []), port)
        wait_until(lambda: facts_of(host, name), "the port's facts", 60)
        return port | {"switch_port": name}, lambda: facts_of(host, name)

    return attach


def test_facts_follow_the_port(ovs_cloud, host, tenant, attach):
    channel = ovs_cloud.channel(shared=True)
    network = tenant.network("10.0.0.0/24", "fd00::/64", **{OPEN: [channel["id"]]})
    port, facts = attach(network, fixed_ips=[{"ip_address": "10.0.0.5"}, {"ip_address": "fd00::5"}])
    expected = records.PortFacts(
        port_id=port["id"],
        project_id=tenant.project_id,
        network_id=network["id"],
        mac=port["mac_address"],
        cidrs=("10.0.0.5/24", "fd00::5/64"),
        device_id=port["device_id"],
        mtu=1450,
        unused_gateways=("10.0.0.1",),
        channels=(channel["id"],),
    )
    eventually(facts, expected)
    definitions = stored(host.vsctl, "Open_vSwitch", ".", "external_ids", records.CHANNELS_KEY)
    assert records.decode_channels(definitions)[0][channel["id"]].port == channel["port"]

    odd = 'a"b;\\ ü'
    tenant.update("port", port["id"], fixed_ips=[{"ip_address": "10.0.0.6"}], device_id=odd)
    tenant.update("network", network["id"], mtu=1400, **{OPEN: []})
    eventually(lambda: (facts().cidrs, facts().mtu, facts().channels), (("10.0.0.6/24",), 1400, ()))
    assert facts().device_id == odd

    before = facts()
    host.vsctl("remove", "Port", port["switch_port"], "external_ids", f'"{records.FACTS_KEY}"')
    eventually(facts, before)

    ovs_cloud.admin.delete("port", port["id"])
    eventually(facts, None)


def test_a_gateway_is_unused_only_while_no_port_can_hold_it(tenant, attach):
    network = tenant.network("10.0.0.0/24")
    _, facts = attach(network)

    def expect(*gateways):
        eventually(lambda: facts().unused_gateways, gateways)

    expect("10.0.0.1")
    interface = f"routers/{tenant.create('router')['id']}/%s_router_interface"
    tenant.call("PUT", interface % "add", {"subnet_id": network["subnets"][0]})
    expect()
    tenant.call("PUT", interface % "remove", {"subnet_id": network["subnets"][0]})
    expect("10.0.0.1")
    other = tenant.create("port", network_id=network["id"], allowed_address_pairs=[{"ip_address": "10.0.0.0/30"}])
    expect()
    tenant.update("port", other["id"], allowed_address_pairs=[])
    expect("10.0.0.1")
    tenant.update("subnet", network["subnets"][0], gateway_ip=None)
    expect()


def test_a_gateway_that_was_held_before_the_first_guest_is_not_unused(tenant, attach):
    network = tenant.network("10.0.0.0/24")
    tenant.create("port", network_id=network["id"], fixed_ips=[{"ip_address": "10.0.0.1"}])
    tenant.create("subnet", network_id=network["id"], cidr="10.0.1.0/24", ip_version=4)
    _, facts = attach(network, fixed_ips=[{"ip_address": "10.0.0.5"}, {"ip_address": "10.0.1.5"}])
    eventually(lambda: facts().unused_gateways, ("10.0.1.1",))


def test_an_external_networks_gateway_is_never_unused(ovs_cloud, tenant, attach):
    network = tenant.network("10.0.0.0/24")
    _, facts = attach(network)
    eventually(lambda: facts().unused_gateways, ("10.0.0.1",))
    ovs_cloud.admin.update("network", network["id"], **{"router:external": True})
    eventually(lambda: facts().unused_gateways, ())


def test_a_provider_networks_gateway_is_never_unused(ovs_cloud, tenant, attach):
    provider = {"provider:network_type": "flat", "provider:physical_network": "physical"}
    network = ovs_cloud.admin.network("10.0.0.0/24", project_id=tenant.project_id, **provider)
    port, facts = attach(network)
    _, facts_on_overlay = attach(tenant.network("10.0.0.0/24"))
    eventually(lambda: facts_on_overlay().unused_gateways, ("10.0.0.1",))
    ovs_cloud.neutron.wait_active(port)
    assert facts().unused_gateways == ()


def test_neutrons_own_ports_and_ports_bound_elsewhere_have_no_facts(ovs_cloud, tenant, attach):
    network = tenant.network("10.0.0.0/24")
    for change in ({"device_owner": "network:dhcp"}, {"binding:host_id": "elsewhere"}):
        port, facts = attach(network)
        ovs_cloud.admin.update("port", port["id"], **change)
        eventually(facts, None)


def test_a_migrations_target_has_facts_before_the_switch_over(ovs_cloud, host, tenant):
    port = tenant.create("port", network_id=tenant.network("10.0.0.0/24")["id"])
    port = ovs_cloud.neutron.bind(port, ovs_cloud.host, str(uuid.uuid4()))
    service = ovs_cloud.neutron.client(roles=("admin", "service"))
    service.call("POST", f"ports/{port['id']}/bindings", {"binding": {"host": host.name}})
    service.update("port", port["id"], **{"binding:profile": {"migrating_to": host.name}})
    name = plug(Guest(host, port["mac_address"], []), port)
    assert wait_until(lambda: facts_of(host, name), "the port's facts", 60).port_id == port["id"]


def test_ports_come_up_without_doorstep_after_one_wait(ovs_cloud, host, tenant, attach):
    network = tenant.network("10.0.0.0/24")
    for _ in range(3):
        port, _ = attach(network)
        ovs_cloud.neutron.wait_active(port)
    assert ovs_cloud.agents[host].output().count("Doorstep was not ready") == 1
