"""Doorstep beside the real OVS agent: its firewalls, its routers and its restarts."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from doorstep.common.contracts import records
from lab.agent import write_ini
from lab.guest import Guest
from lab.openstack.ovs_agent import plug
from lab.openstack.venvs import NEUTRON
from lab.system import ip, wait_until
from tests.openstack.cloud import OPEN, echo, echo_backend, eventually, facts_of


@pytest.fixture
def cloud(ovs_cloud):
    assert ovs_cloud.doorstep.agent.running
    return ovs_cloud


def test_a_port_is_not_up_until_doorstep_serves_it(cloud):
    tenant = cloud.neutron.client()
    instance = cloud.nova.add_instance(project_id=tenant.project_id)
    port = tenant.create("port", network_id=tenant.network("10.0.0.0/24")["id"])
    port = cloud.neutron.bind(port, cloud.host, instance.id)
    guest = Guest(cloud.host, port["mac_address"], tenant.cidrs(port))
    agent = cloud.agents[cloud.host]
    cloud.doorstep.agent.process.send_signal(signal.SIGSTOP)
    try:
        plug(guest, port)
        wait_until(lambda: f"Port {port['id']} updated" in agent.output(), "the agent to wire the port", 60)
        with pytest.raises(TimeoutError):
            wait_until(lambda: tenant.show("port", port["id"])["status"] == "ACTIVE", "the port", 3, 0.2)
    finally:
        cloud.doorstep.agent.process.send_signal(signal.SIGCONT)
    cloud.neutron.wait_active(port)
    assert guest.request("/openstack").status == 200


def test_a_port_whose_tap_comes_later_does_not_stall_the_agent(cloud):
    """On a live migration's target, Nova makes the tap only after Neutron has reported the port as up."""
    tenant, host = cloud.neutron.client(), cloud.host
    network = tenant.network("10.0.0.0/24")
    instance = cloud.nova.add_instance(project_id=tenant.project_id)
    port = cloud.neutron.bind(tenant.create("port", network_id=network["id"]), host, instance.id)
    guest = Guest(host, port["mac_address"], tenant.cidrs(port))
    ip(f"link set {guest.tap} down", f"link set {guest.tap} name absent", namespace=host.namespace)
    name = plug(guest, port)
    assert host.vsctl("get", "Interface", name, "ofport") == "-1"
    # The agent reports in order, so it has dealt with the first port when this one is up.
    cloud.boot(tenant, network)
    assert "Doorstep was not ready" not in cloud.agents[host].output()

    ip(f"link set absent name {guest.tap}", f"link set {guest.tap} up", namespace=host.namespace)
    cloud.neutron.wait_active(port)
    guest.wait_served(within=60)


def test_a_guest_with_no_router_and_no_egress_rule_is_served_through_its_gateway(cloud):
    tenant = cloud.neutron.client()
    network = tenant.network("10.0.0.0/24")
    port = tenant.create("port", network_id=network["id"], security_groups=[])
    vm = cloud.boot(tenant, port=port, via="10.0.0.1")
    assert vm.identity() == vm.instance.id

    tenant.create("port", network_id=network["id"], fixed_ips=[{"ip_address": "10.0.0.1"}])

    def gateway_answers():
        vm.guest.run("ip", "neighbour", "flush", "dev", "eth0")
        return vm.guest.answer_or_none(timeout=2) is not None

    eventually(gateway_answers, False)


def test_restarting_the_ovs_agent_fails_no_request(cloud):
    tenant, agent = cloud.neutron.client(), cloud.agents[cloud.host]
    channel = cloud.channel(backends=[echo_backend(cloud.lab)], projects=[tenant.project_id])
    network = tenant.network("10.0.0.0/24", **{OPEN: [channel["id"]]})
    vm = cloud.boot(tenant, network, via="10.0.0.1")
    cloud.host.ofctl("add-flow", "br-int", "cookie=0xbad,priority=1,in_port=9999,actions=drop")
    done = threading.Event()

    def load():
        statuses = []
        with vm.guest.connect(channel["port"]) as held:
            while not done.wait(0.02):
                statuses.append(vm.guest.request("/", timeout=30).status)
                held.sendall(b".")
                assert held.recv(1) == b"."
        return statuses

    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(load)
        try:
            agent.stop()
            agent.start()
            newcomer = cloud.boot(tenant, network)
            wait_until(agent.has_cleaned_up, "the agent to remove stale flows", 60)
        finally:
            done.set()
    assert set(requests.result()) == {200}
    assert "cookie 0xbad" in agent.output()
    assert f"cookie {records.STEERING_COOKIE:#x}" not in agent.output()
    assert echo(newcomer.guest, channel) == b"hello"


def test_hybrid_plug_under_a_server_without_the_plugin(cloud_without_plugin):
    cloud = cloud_without_plugin
    host = cloud.add_host(firewall="iptables_hybrid")
    cloud.add_doorstep(host)
    tenant = cloud.neutron.client()
    vm = cloud.boot(tenant, tenant.network("10.0.0.0/24", "fd00::/64"), host=host, hybrid=True)
    assert vm.port["binding:vif_details"]["ovs_hybrid_plug"]
    assert vm.identity() == vm.identity(family=6) == vm.instance.id
    assert "Doorstep was not ready" not in cloud.agents[host].output()

    refused = cloud.neutron.openstack(tenant, "network", "channel", "list", check=False)
    assert "lacks the doorstep service plugin" in refused.stderr


def test_a_guest_that_routes_through_a_distributed_router(cloud_without_plugin):
    cloud = cloud_without_plugin
    dvr = {"agent": {"enable_distributed_routing": True, "l2_population": True}}
    host = cloud.add_host(firewall="noop", sections=dvr)
    cloud.add_doorstep(host)
    start_l3_agent(cloud, host)
    tenant = cloud.neutron.client()
    network = tenant.network("10.0.0.0/24")
    router = cloud.admin.create("router", project_id=tenant.project_id, distributed=True)
    tenant.call("PUT", f"routers/{router['id']}/add_router_interface", {"subnet_id": network["subnets"][0]})
    vm = cloud.boot(tenant, network, host=host, via="10.0.0.1")
    assert facts_of(host, vm.switch_port).unused_gateways == ()

    vm.guest.wait_served(within=120)
    assert vm.identity() == vm.instance.id
    (interface,) = cloud.admin.list("port", device_id=router["id"])
    assert interface["device_owner"] == "network:router_interface_distributed"
    assert interface["mac_address"] in vm.guest.run("ip", "neighbour", "show", "10.0.0.1").stdout


def start_l3_agent(cloud, host):
    config_file = host.directory / "l3.ini"
    sections = {"agent_mode": "dvr", "interface_driver": "openvswitch", "enable_metadata_proxy": False}
    write_ini(config_file, {"DEFAULT": sections})
    files = ("--config-file", cloud.agents[host].config_file, "--config-file", config_file)
    daemon = host.daemon("l3-agent", NEUTRON.program("neutron-l3-agent"), *files, env=NEUTRON.env)
    daemon.wait_until(lambda: cloud.admin.list("agent", binary="neutron-l3-agent"), "it to register", 120)
