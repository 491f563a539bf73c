"""How Doorstep's cost grows with the host's own ports, and with a trunk's."""

import selectors
import signal
import statistics
import time

from benchmarks import tools
from benchmarks.tools import Client, Plugger, Table, first_answers, interface_of, ms, prepare, say
from doorstep.agent.reconciler import audit_seconds
from doorstep.common.contracts import lease
from doorstep.hypervisor.ovsdb.database import as_map
from doorstep.hypervisor.responder_control import counters
from lab.clouds import CLOUDS
from lab.clouds.base import Network, Port
from lab.clouds.ovs import facts_of
from lab.deployment import Deployment
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.system import ip, wait_until
from lab.traffic import Poller
from lab.usage import cpu_seconds, descriptors, pss_mib

TRUNKS = "/doorstep/v1/trunks"
PLUGS = 20


def _plug(cloud, plugger, ports):
    plugger.plug([interface_of(port) for port in ports], None if cloud.ovn else list(map(facts_of, ports)))


def _sync(cloud):
    if cloud.ovn:
        cloud.ovn.nbctl("--wait=hv", "sync")


def _add_idle_ports(cloud, plugger, networks, ports):
    """Ports with an IPv4 and an IPv6 address, and no guest."""
    made = [Network(("10.0.0.0/16", "fd00::/64"), 1442) for _ in range(networks)]
    idle = [Port(made[number % networks], made[number % networks].allocate()) for number in range(ports)]
    if cloud.ovn:
        cloud.ovn.nbctl(*(word for network in made for word in cloud.network_words(network)))
        cloud.save_all(idle)
    _plug(cloud, plugger, idle)
    return made


def populate(site, plugger, networks, ports):
    made = _add_idle_ports(site.cloud, plugger, networks, ports)
    wait_until(lambda: sum(port["ready"] for port in site.report()["ports"]) >= ports, "all ports", 300, 0.5)
    _sync(site.cloud)
    return made


def _timed_plug(cloud, plugger, port):
    if cloud.ovn:
        cloud.bind(port)
    time.sleep(0.2)
    wait = first_answers([port.guest], lambda: _plug(cloud, plugger, [port]), 0.005)
    time.sleep(0.3)
    return wait


def _add_links(cloud, plugger, networks):
    """Give each network the veth pair that Doorstep would, from br-int to a second bridge."""
    host, pairs = cloud.host, [(f"outer{number}", f"inner{number}") for number in range(len(networks))]
    for outer, inner in pairs:
        ip(f"link add {outer} up type veth peer name {inner}", f"link set {inner} up", namespace=host.namespace)
    ids = (as_map({"iface-id": network.metadata_port_id}) for network in networks)
    plugger.plug([{"name": outer, "external_ids": each} for (outer, _), each in zip(pairs, ids, strict=True)])
    host.vsctl("add-br", "second", "--", "set", "Bridge", "second", "datapath_type=netdev", "fail_mode=secure")
    host.vsctl(*(word for _, inner in pairs for word in ("--", "add-port", "second", inner)))


def _alone(driver, networks, ports, with_links=False):
    """Return the median wait on the same host with no agent, where each new guest's network has a server already."""
    with Lab() as lab:
        cloud = CLOUDS[driver](lab)
        plugger = Plugger(cloud.host)
        made = _add_idle_ports(cloud, plugger, networks, ports)
        new = [prepare(cloud, cloud.port(made[number])) for number in range(PLUGS)]
        servers = [tools.ready_made_server(cloud.host, port.network, [port]) for port in new]
        plugger.plug(servers, None if cloud.ovn else [""] * PLUGS)
        if with_links:
            _add_links(cloud, plugger, made[PLUGS:])
        _sync(cloud)
        tools.settle(tools.machine_cpu, 5)
        return statistics.median(_timed_plug(cloud, plugger, port) for port in new)


def idle_cpu(pids, ports):
    """The time holds one audit of the flows."""
    before, seconds = cpu_seconds(pids), audit_seconds(ports)
    time.sleep(seconds)
    return (cpu_seconds(pids) - before) / seconds


def restart_seconds(site):
    site.doorstep.stop()
    started = time.monotonic()
    site.doorstep.start()
    return time.monotonic() - started


def restart_wait(site, port, number):
    """Return the longest that a guest waits, of three times that the agent gets this signal and starts again."""
    with Poller(port.guest, port.instance_id, timeout=60) as poller:
        for _ in range(3):
            site.doorstep.stop(number)
            # This is the units' RestartSec.
            time.sleep(0.1 if number == signal.SIGKILL else 0)
            site.doorstep.start(wait=False)
            time.sleep(lease.LEASE_SECONDS)
            poller.wait_for_more(50)
    if poller.failures or poller.wrong:
        raise RuntimeError(f"a restart failed requests: {poller.failures}, {poller.wrong}")
    return max(poller.latencies)


def _local(driver, networks, ports):
    say(f"{driver}: {ports} ports on {networks} networks")
    alone = ms(_alone(driver, networks, ports))
    linked = ms(_alone(driver, networks, ports, True)) if driver == "ovn" and networks > PLUGS else ""
    with Lab() as lab:
        site = Deployment(lab, driver, InstantUpstream(lab))
        plugger, host = Plugger(site.host), site.host
        made = populate(site, plugger, networks, ports)
        new = [prepare(site.cloud, site.cloud.port(made[number])) for number in range(PLUGS)]
        _sync(site.cloud)
        tools.settle(tools.machine_cpu, 5)
        groups = site.pids(), [host.ovsdb_server.pid], [each.pid for each in (host.vswitchd, host.controller) if each]
        waits, costs = [], []
        for port in new:
            before = list(map(cpu_seconds, groups))
            waits.append(_timed_plug(site.cloud, plugger, port))
            costs.append([cpu_seconds(pids) - earlier for pids, earlier in zip(groups, before, strict=True)])
        # Without the extremes, since an audit falls into one plug or another.
        means = [statistics.mean(sorted(each)[2:-2]) for each in zip(*costs, strict=True)]
        pids = site.pids()
        held = f"{pss_mib(pids):.0f} MiB", descriptors(pids), f"{idle_cpu(pids, ports + PLUGS):.1%}"
        return (
            ms(statistics.median(waits)),
            alone,
            linked,
            *map(ms, means),
            *held,
            ms(restart_seconds(site)),
            *(ms(restart_wait(site, new[0], number)) for number in (signal.SIGTERM, signal.SIGKILL)),
        )


def run(_):
    cases = [(driver, *size) for driver in ("ovn", "ovs") for size in ((20, 100), (200, 1000))]
    table = Table(("Measure", *(f"`{driver}`, {ports:,} ports" for driver, _, ports in cases)))
    labels = ("One more port: plug to first answer", "The same with no agent")
    labels += ("The same with no agent, but Doorstep's veth pairs", "One more port: Doorstep's CPU time")
    labels += ("One more port: CPU time of the local ovsdb-server",)
    labels += ("One more port: CPU time of ovs-vswitchd and ovn-controller", "Memory (PSS)", "Open descriptors")
    labels += (
        "CPU when idle, of one core",
        "Agent restart to in sync",
        "A guest's longest wait through a restart",
        "The same through a crash",
    )
    for row in zip(labels, *(_local(*case) for case in cases), strict=True):
        table.add(*row)
    return table


def _trunk(subports, waiters):
    """The clock starts when a second client of the Southbound database sees the new subport."""
    say(f"{subports} subports, {waiters} waiting")
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab), long_polls_per_port=0, **tools.UNLIMITED)
        parent, network = site.boot(), site.cloud.network("10.64.0.0/16")
        nics = [
            parent,
            *(site.boot(parent.network, instance_id=parent.instance_id) for _ in range(min(9, waiters - 1))),
        ]
        nested = [
            Port(network, network.allocate(), parent=parent, vlan=n + 1, instance_id="") for n in range(subports + 5)
        ]
        site.cloud.save_all(nested[:subports])
        wait_until(
            lambda: parent.guest.request(TRUNKS).text.count("segmentation_id") == subports, "the subports", 120, 0.2
        )
        names = {"Port_Binding": [["logical_port", "==", port.id] for port in nested[subports:]]}
        watcher = Client(lab, "OVN_Southbound", site.cloud.ovn.sb, {"Port_Binding": ["logical_port"]}, names).database
        waits = []
        for number, subport in enumerate(nested[subports:], 1):
            waiting = selectors.DefaultSelector()
            for index in range(waiters):
                connection = nics[index % len(nics)].guest.connect()
                connection.sendall(f"GET {TRUNKS}?wait_for_change=true HTTP/1.0\r\n\r\n".encode())
                waiting.register(connection, selectors.EVENT_READ)
            wait_until(lambda: counters(site.state).waiting == waiters, "the waiters")
            site.cloud.ovn.nbctl("--wait=hv", "sync")
            tools.settle(tools.machine_cpu, 3)
            memory = pss_mib(site.pids())
            site.cloud.save(subport)
            watcher.block_until(lambda number=number: len(watcher.rows["Port_Binding"]) == number, 60)
            started = time.monotonic()
            while waiting.get_map():
                for key, _ in waiting.select(30):
                    if not key.fileobj.recv(2**20):
                        waiting.unregister(key.fileobj).fileobj.close()
            waits.append(time.monotonic() - started)
        return ms(statistics.median(waits)), f"{memory:.0f} MiB"


def run_trunks(_):
    table = Table(("Subports", "Waiting requests", "Database change to the last whole answer", "Memory (PSS)"))
    for subports, waiters in ((100, 1), (1000, 1), (2, 100), (2, 1000)):
        table.add(f"{subports:,}", f"{waiters:,}", *_trunk(subports, waiters))
    return table
