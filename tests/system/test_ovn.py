"""What only the ovn driver does: bindings, localports, migration and liveness."""

import json
import re
import uuid

import pytest

from doorstep.agent.sources.ovn.migrations import Migrations
from doorstep.common.config.loader import ConfigSource
from doorstep.hypervisor.ovsdb import southbound
from lab.agent import Doorstep
from lab.clouds import OvnCloud
from lab.deployment import Deployment
from lab.guest import Guest
from lab.pki import Authority
from lab.system import ip, run, wait_until
from lab.traffic import Poller
from lab.upstream import Upstream
from tests.system.support import is_silent, who


@pytest.fixture
def site(lab):
    return Deployment(lab, "ovn")


def attachments(host):
    return [name for name in host.vsctl("list-ports", "br-int").split() if name.startswith("dso-")]


@pytest.mark.parametrize("monitor_all", [False, True])
def test_a_network_is_attached_once_a_port_is_bound_and_until_none_is(lab, monitor_all):
    site = Deployment(lab, "ovn", monitor_all=monitor_all)
    cloud, elsewhere = site.cloud, site.cloud.add_host()
    port, remote = cloud.port(cloud.network()), cloud.port(cloud.network())
    cloud.bind(remote, elsewhere)
    cloud.bind(port)
    attached = wait_until(lambda: attachments(site.host), "the attachment")
    assert site.report()["ports"] == []
    assert port.mac not in "".join(site.flows())
    identity = site.host.vsctl("get", "Interface", attached[0], "_uuid")
    site.doorstep.stop()
    site.doorstep.start()
    cloud.plug(port, cloud.guest_for(port))
    site.wait_served(port)
    assert [site.host.vsctl("get", "Interface", name, "_uuid") for name in attachments(site.host)] == [identity]
    cloud.unplug(port)
    wait_until(lambda: port.mac not in "".join(site.flows()), "the flows to go")
    cloud.bind(port, elsewhere)
    wait_until(lambda: not attachments(site.host), "the attachment to go")


@pytest.mark.parametrize("completed", [True, False], ids=["completed", "aborted"])
def test_a_migrations_target_is_ready_first_and_the_loser_cleans_up(site, completed):
    source, target = site.host, site.cloud.add_host()
    on_target = site.cloud.doorstep(target, nova=site.nova)
    port = site.boot()
    site.cloud.add_subport(port, site.cloud.network("10.7.0.0/24"), 7)
    site.cloud.bind(port, source)
    old, new = port.guest, site.cloud.guest_for(port, target)
    wait_until(lambda: '"segmentation_id": 7' in old.request("/doorstep/v1/trunks").text, "the subport")
    trunks = old.request("/doorstep/v1/trunks")
    with Poller(old, port.instance_id) as poller:
        site.cloud.bind(port, source, target)
        site.cloud.plug(port, new)
        on_target.wait_ready(port.id)
        assert source.chassis in site.cloud.ovn.sbctl("get", "Port_Binding", port.id, "options:requested-chassis")
        assert new.wait_served("/doorstep/v1/trunks").headers["ETag"] == trunks.headers["ETag"]
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])
    winner, loser = (new, old) if completed else (old, new)
    with Poller(winner, port.instance_id) as poller:
        site.cloud.bind(port, winner.host)
        wait_until(lambda: not attachments(loser.host), "the loser to clean up")
        poller.wait_for_more()
    assert (poller.failures, poller.wrong) == ([], [])
    assert winner.request("/doorstep/v1/trunks").body == trunks.body
    assert port.mac not in loser.host.ofctl("dump-flows", "br-doorstep")


def test_an_external_port_is_served_by_the_chassis_that_claims_it(site):
    lab, ovn = site.lab, site.cloud.ovn
    hosts = [site.host, site.cloud.add_host()]
    site.cloud.doorstep(hosts[1], nova=site.nova)
    network = site.cloud.network("10.0.0.0/24")
    port = site.cloud.port(network)
    # The machine hangs on a physical switch, as do both hosts.
    rack = type("Rack", (), {"lab": lab, "namespace": lab.add_namespace("rack")})
    machine = Guest(rack, port.mac, port.cidrs, network.next_hop)
    ip("link add wire type bridge", "link set wire up", f"link set {machine.tap} master wire", namespace=rack.namespace)
    for host in hosts:
        cable = f"link add {host.name} type veth peer name uplink netns {host.namespace}"
        ip(cable, f"link set {host.name} master wire up", namespace=rack.namespace)
        ip("link set uplink up", namespace=host.namespace)
        host.add_bridge("br-ex")
        host.vsctl(
            "add-port", "br-ex", "uplink", "--", "set", "open", ".", "external_ids:ovn-bridge-mappings=phys:br-ex"
        )
    ovn.nbctl(
        *("lsp-add", f"neutron-{network.id}", "provnet", "--", "lsp-set-type", "provnet", "localnet"),
        *("--", "lsp-set-addresses", "provnet", "unknown", "--", "lsp-set-options", "provnet", "network_name=phys"),
        *("--", "ha-chassis-group-add", "group"),
    )
    group = ovn.nbctl("--bare", "--columns=_uuid", "find", "HA_Chassis_Group", "name=group")
    ovn.nbctl("set", "Logical_Switch_Port", port.id, "type=external", f"ha_chassis_group={group}")
    for owner, other in (hosts, hosts[::-1]):
        ovn.nbctl("ha-chassis-group-add-chassis", "group", owner.chassis, "10")
        wait_until(lambda owner=owner, other=other: attachments(owner) and not attachments(other), "the claim")
        # As time would, make the machine and the physical switch forget where the metadata port was.
        ip("neighbour flush dev eth0", namespace=machine.namespace)
        ip("link set wire type bridge fdb_flush", namespace=rack.namespace)
        assert port.instance_id in machine.wait_served().text
        ovn.nbctl("ha-chassis-group-remove-chassis", "group", owner.chassis)
        wait_until(lambda owner=owner: not attachments(owner), "the release")


def test_no_row_of_another_hosts_port_arrives(site):
    ovn = site.cloud.ovn
    run("ovs-appctl", "-t", ovn.directory / "sb.ctl", "vlog/set", "jsonrpc:console:dbg")
    local = site.boot()
    remote = [site.cloud.port(local.network), site.cloud.port(site.cloud.network())]
    later = site.boot(local.network)
    # Only Doorstep's connection selects.
    log = ovn.sb_server.output()
    [connection] = set(re.findall(r"\|(unix#\d+): received request, method=\"transact\".*\"select\"", log))
    sent = "".join(line for line in log.splitlines() if f"|{connection}: send " in line)
    assert later.id in sent
    assert not [port for port in remote if port.id in sent]
    assert remote[1].network.metadata_port_id not in sent


def test_a_relay_serves_as_the_southbound_database(lab):
    site = Deployment(lab, "ovn", start=False)
    ovn, socket = site.cloud.ovn, lab.directory / "relay.sock"
    lab.daemon("relay", "ovsdb-server", f"--remote=punix:{socket}", f"relay:OVN_Southbound:{ovn.sb}", env=ovn.env)
    site.doorstep.configure({"ovn": {"ovn_sb_connection": f"unix:{socket}"}})
    site.doorstep.start()
    port = site.boot()
    assert who(port.guest) == port.instance_id
    wait_until(lambda: "ovn-metadata-id" in ovn.sbctl("list", "Chassis_Private"), "liveness, written through the relay")


def test_monitor_all_serves_the_same(lab):
    site = Deployment(lab, "ovn", monitor_all=True)
    remote, port = site.cloud.port(site.cloud.network()), site.boot()
    assert who(port.guest) == port.instance_id
    assert site.port_report(remote) == {}
    site.cloud.destroy(port)
    wait_until(lambda: not attachments(site.host), "clean-up")


def test_a_port_named_for_another_networks_metadata_port_is_not_taken_for_it(site):
    network, other = site.cloud.network(), site.cloud.network()
    forged = f'external_ids:"neutron:device_id"=ovnmeta-{network.id}'
    site.cloud.ovn.nbctl("set", "Logical_Switch_Port", other.metadata_port_id, forged)
    forger, port = site.boot(other), site.boot(network)
    assert site.port_report(port)["metadata_port"]["name"] == network.metadata_port_id
    assert (who(port.guest), who(forger.guest)) == (port.instance_id, forger.instance_id)


def test_a_metadata_port_that_is_missing_or_made_again_is_followed(site):
    port = site.boot()
    site.cloud.ovn.nbctl("lsp-del", port.network.metadata_port_id)
    site.wait_skipped(port, "no metadata port")
    port.network.metadata_port_id = str(uuid.uuid4())
    site.cloud.save_network(port.network)
    site.wait_served(port)


def test_a_port_whose_replies_might_reach_another_vm_is_not_served(site):
    victim = site.boot()
    bystander, other = site.boot(victim.network), site.boot(victim.network)
    # Neutron writes an address pair's MAC like this.
    site.cloud.ovn.nbctl("lsp-set-addresses", other.id, f"{other.mac} {other.addresses[0]}", victim.mac)
    site.wait_skipped(victim, "shares a MAC")
    assert is_silent(victim.guest)
    assert who(other.guest) == other.instance_id
    site.cloud.ovn.nbctl("lsp-set-addresses", other.id, "unknown")
    site.wait_skipped(other, "'unknown'")
    site.wait_served(victim)
    assert who(bystander.guest) == bystander.instance_id


def test_port_security_and_security_groups_apply(site):
    port, ovn = site.boot(), site.cloud.ovn
    ovn.nbctl("--wait=hv", "lsp-set-port-security", port.id, " ".join([port.mac, *port.addresses]))
    assert who(port.guest) == who(port.guest, family=6) == port.instance_id
    ovn.nbctl("--wait=hv", "acl-add", f"neutron-{port.network.id}", "from-lport", "1001", "ip", "drop")
    wait_until(lambda: is_silent(port.guest), "the ACL to apply")


def test_a_vlan_transparent_network_is_served_though_ovn_answers_no_arp(site):
    network = site.cloud.network()
    site.cloud.ovn.nbctl("set", "Logical_Switch", f"neutron-{network.id}", "other_config:vlan-passthru=true")
    port = site.boot(network)
    assert who(port.guest) == port.instance_id


def test_a_network_of_many_subnets_costs_no_more_flows(site):
    narrow = site.boot(site.cloud.network("10.0.0.0/24"))
    wide = site.cloud.network(*(f"10.{n >> 8}.{n & 255}.0/24" for n in range(2000)))
    port = site.cloud.port(wide, cidrs=["10.7.200.5/24"])
    site.cloud.plug(port, Guest(site.host, port.mac, port.cidrs, "10.7.200.2"))
    assert port.instance_id in port.guest.wait_served().text
    assert sum(port.mac in flow for flow in site.flows()) == sum(narrow.mac in flow for flow in site.flows())


def test_liveness_is_reported_over_tls_under_rbac(lab):
    cloud, authority = OvnCloud(lab), Authority(lab)
    ovn, host, port = cloud.ovn, cloud.host, lab.free_port()
    server, server_key = authority.issue("southbound")
    ovn.sb_server.stop()
    ovn.sb_server.command += ["--remote=db:OVN_Southbound,SB_Global,connections", f"--ca-cert={authority.file}"]
    ovn.sb_server.command += [f"--private-key={server_key}", f"--certificate={server}"]
    ovn.sb_server.start()
    wait_until(lambda: run("ovsdb-client", "list-dbs", ovn.sb, check=False).stdout, "the database")
    ovn.sbctl("set-connection", "role=ovn-controller", f"pssl:{port}:{lab.address}")
    certificate, key = authority.issue(host.chassis)
    tls = {"ovn_sb_private_key": key, "ovn_sb_certificate": certificate, "ovn_sb_ca_cert": authority.file}
    sections = {"ovn": {"ovn_sb_connection": f"ssl:{lab.address}:{port}", **tls}}

    def keys():
        listing = ovn.sbctl("--format=json", "--columns=external_ids", "list", "Chassis_Private", host.chassis)
        return {key: value for key, value in json.loads(listing)["data"][0][0][1] if key.startswith("neutron:")}

    doorstep = Doorstep(host, Upstream(lab), sections=sections, report_liveness=False)
    cloud.boot(cloud.network()).guest.wait_served()
    wait_until(lambda: "doorstep:host" in ovn.sbctl("list", "Chassis_Private"), "the host's record")
    assert keys() == {}
    doorstep.stop()
    doorstep.configure(report_liveness=True)
    doorstep.start()
    wait_until(keys, "the agent to register")
    assert keys()["neutron:ovn-metadata-id"] == str(uuid.uuid5(uuid.UUID(host.chassis), "metadata_agent"))
    ovn.nbctl("set", "NB_Global", ".", "nb_cfg=41")
    wait_until(lambda: keys()["neutron:ovn-metadata-sb-cfg"] == "41", "the heartbeat")
    doorstep.stop()
    assert keys()["neutron:ovn-metadata-sb-cfg"] == "-2"


def test_a_clustered_southbound_database_fails_over(lab):
    cloud = OvnCloud(lab)
    ovn, folder = cloud.ovn, lab.folder("cluster")
    raft = [f"tcp:{lab.address}:{lab.free_port()}" for _ in range(3)]
    ports = [lab.free_port() for _ in range(3)]
    remotes = ",".join(f"tcp:{lab.address}:{port}" for port in ports)
    ovn.sb_server.stop()
    run("ovsdb-tool", "create-cluster", folder / "0.db", ovn.directory / "sb.db", raft[0])
    servers = []
    for number, port in enumerate(ports):
        if number:
            run("ovsdb-tool", "join-cluster", folder / f"{number}.db", "OVN_Southbound", raft[number], raft[0])
        options = f"--remote=ptcp:{port}:{lab.address}", f"--unixctl={folder}/{number}.ctl"
        servers.append(lab.daemon(f"sb{number}", "ovsdb-server", folder / f"{number}.db", *options))
        run("ovsdb-client", "wait", f"tcp:{lab.address}:{port}", "OVN_Southbound", "connected")
    ovn.northd.stop()
    ovn.northd.command[-1] = f"--ovnsb-db={remotes}"
    ovn.northd.start()
    cloud.host.vsctl("set", "open", ".", f'external_ids:ovn-remote="{remotes}"')
    doorstep = Doorstep(cloud.host, Upstream(lab), sections={"ovn": {"ovn_sb_connection": remotes}})
    known = cloud.boot(cloud.network())
    known.guest.wait_served(within=60)
    sockets = cloud.host.run("ss", "-Htnp", "state", "established").stdout.splitlines()
    [ours] = [line for line in sockets if f"pid={doorstep.agent.pid}," in line]
    with Poller(known.guest, known.instance_id) as poller:
        servers[next(n for n, port in enumerate(ports) if f":{port} " in ours)].stop()
        new = cloud.boot(cloud.network())
        assert new.instance_id in new.guest.wait_served(within=60).text
    assert (poller.failures, poller.wrong) == ([], [])


def test_a_bound_ports_life_has_the_southbound_server_scan_for_one_change_of_the_condition(site):
    neighbour, ovn = site.boot(), site.cloud.ovn
    run("ovs-appctl", "-t", ovn.directory / "sb.ctl", "vlog/set", "jsonrpc:console:dbg")
    run("ovs-appctl", "-t", ovn.directory / "sb.ctl", "vlog/disable-rate-limit", "jsonrpc")
    for network in (site.cloud.network(), neighbour.network):
        port = site.cloud.port(network)
        site.cloud.bind(port)
        wait_until(lambda port=port: f'"parent_port","==","{port.id}"' in ovn.sb_server.output(), "the change")
        site.cloud.plug(port, site.cloud.guest_for(port))
        site.wait_served(port)
        site.cloud.destroy(port)
        wait_until(lambda port=port: not site.port_report(port), "the port to go")
    # ovn-controller changes its condition too, and only it has clauses on `options`.
    requests = re.findall(r'received request, method="monitor_cond_change".*', ovn.sb_server.output())
    assert len([each for each in requests if "Port_Binding" in each and '"options"' not in each]) == 2


def test_a_boot_time_that_is_told_just_after_a_host_began_to_listen_is_heard(site):
    """With no other change in between, a careless condition crashes the Southbound server."""
    hosts = site.host, site.cloud.add_host()
    site.doorstep.stop()
    settings = ConfigSource([site.doorstep.config_file], []).load().southbound
    source, target = (southbound.connect(settings, [site.cloud.ovn.sb], each.chassis) for each in hosts)
    for each in (source, target):
        site.lab.on_close(each.close)
        each.block_until(lambda each=each: each.rows["Chassis_Private"], 30)
    listener = Migrations(target, hosts[1].chassis)
    listener.listen_to(frozenset(source.rows["Chassis"]))
    target.block_until(lambda: len(target.rows["Chassis_Private"]) == 2, 30)
    Migrations(source, hosts[0].chassis).tell({"port": 1})
    source.transact([])
    target.block_until(listener.heard, 30)
    assert list(listener.heard()) == ["port"]
