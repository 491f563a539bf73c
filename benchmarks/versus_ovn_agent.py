"""Doorstep beside neutron-ovn-agent, each on a fresh host."""

import statistics

from benchmarks import tools
from benchmarks.tools import InstantUpstream, Plugger, Table, first_answers, interface_of, ms, prepare, say
from doorstep.ovsdb.database import as_map
from lab.clouds import OvnCloud
from lab.clouds.base import Network, Port
from lab.guest import Guest
from lab.openstack.nova import Nova
from lab.openstack.stock_agent import StockAgent
from lab.site import Lab
from lab.system import ip, processes_in
from lab.usage import cpu_seconds, pss_mib
from lab.vm import cloud_init

PLUGS = 9
WIDE = tuple(f"10.{number >> 8}.{number & 255}.0/24" for number in range(1700))


class Side:
    """A fresh host, and one of the two agents on it."""

    def __init__(self, lab, name, nova=None):
        self.lab, self.name, self.cloud = lab, name, OvnCloud(lab)
        self.nova = nova or InstantUpstream(lab)
        self.plugger = Plugger(self.cloud.host)
        self._infrastructure = set(processes_in(self.cloud.host.namespace))

    def start(self, workers=0, wait=True):
        if self.name == "stock":
            self.agent = StockAgent(self.cloud.host, self.nova, self.cloud.ovn, workers, wait=wait)
        else:
            self.agent = self.cloud.doorstep(nova=self.nova, start=False, **tools.UNLIMITED)
            self.agent.start(wait)

    def pids(self):
        namespaces = [self.cloud.host.namespace, *StockAgent.namespaces()]
        return [pid for name in namespaces for pid in processes_in(name) if pid not in self._infrastructure]

    def ports(self, networks, cidrs=WIDE[:1], bound=True, **details):
        """One on each of so many new networks, not yet plugged. Neutron binds a port before Nova plugs it."""
        made = [Network(cidrs, 1500) for _ in range(networks)]
        ports = [Port(network, network.allocate()[:1], **details) for network in made]
        for port in ports:
            binding = self.cloud.bind_words(port) if bound else ()
            self.cloud.ovn.nbctl(*self.cloud.network_words(port.network), *self.cloud.port_words(port), *binding)
        return [prepare(self.cloud, port) for port in ports]

    def plug(self, ports, interval=0.003):
        self.cloud.ovn.nbctl("--wait=hv", "sync")
        tools.settle(tools.machine_cpu, 3)
        rows = [interface_of(port) for port in ports]
        return first_answers([port.guest for port in ports], lambda: self.plugger.plug(rows), interval)

    def warm(self, **options):
        self.start(**options)
        [port] = self.ports(1)
        self.plug([port], 0.05)
        return port.guest


def _one_at_a_time(side, cidrs, count, bound=True):
    """The median wait, and the agent's mean CPU time for each port, from before it exists."""
    waits, cpu = [], 0.0
    for _ in range(count):
        pids = side.pids()
        before = cpu_seconds(pids)
        waits.append(side.plug(side.ports(1, cidrs, bound)))
        cpu += cpu_seconds(pids) - before
    return statistics.median(waits), cpu / count


def _ovn_alone(cidrs, networks, repeats):
    """With no agent: the guests and their metadata ports' interfaces are plugged at once, ready made."""
    with Lab() as lab:
        side = Side(lab, "none")
        host, waits = side.cloud.host, []
        for _ in range(repeats):
            ports, rows = side.ports(networks, cidrs), []
            for port in ports:
                network = port.network
                server = Guest(host, network.metadata_mac, [network.addresses(2)[0]])
                neighbour = f"neighbour replace {port.addresses[0]} lladdr {port.mac} dev eth0"
                ip("address add 169.254.169.254/32 dev eth0", neighbour, namespace=server.namespace)
                config = lab.directory / f"{server.namespace}.cfg"
                config.write_text(
                    "global\n nbthread 1\n maxconn 200\nfrontend a\n mode http\n bind :80\n http-request return\n"
                )
                daemon = lab.daemon(server.namespace, "haproxy", "-f", config, namespace=server.namespace)
                daemon.wait_until(lambda server=server: server.run("ss", "-Hltn").stdout, "a server")
                rows += [
                    {"name": server.tap, "external_ids": as_map({"iface-id": network.metadata_port_id})},
                    interface_of(port),
                ]
            side.cloud.ovn.nbctl("--wait=hv", "sync")
            tools.settle(tools.machine_cpu, 3)
            guests = [port.guest for port in ports]
            waits.append(
                first_answers(guests, lambda rows=rows: side.plugger.plug(rows), 0.003 if networks == 1 else 0.02)
            )
        return statistics.median(waits)


def _measure(name):
    found = {}
    with Lab() as lab:
        say(f"{name}: plugging one network at a time")
        side = Side(lab, name)
        side.warm()
        found["plug"], found["plug cpu"] = _one_at_a_time(side, WIDE[:1], PLUGS)
        found["plug, unbound"], _ = _one_at_a_time(side, WIDE[:1], PLUGS, bound=False)
    for key, bound in (("wide", True), ("wide, unbound", False)):
        with Lab() as lab:
            side = Side(lab, name)
            side.warm()
            found[key], found[f"{key} cpu"] = _one_at_a_time(side, WIDE, 5, bound)
    for key, bound in (("burst", True), ("burst, unbound", False)):
        say(f"{name}: 20 networks at once")
        bursts = []
        for _ in range(3):
            with Lab() as lab:
                side = Side(lab, name)
                side.warm()
                bursts.append(side.plug(side.ports(20, bound=bound), 0.02))
                tools.settle(tools.machine_cpu, 3)
                found["memory"], found["processes"] = pss_mib(side.pids()), len(side.pids())
        found[key] = statistics.median(bursts)
    rates = []
    for workers in (0, 2, 4) if name == "stock" else (0,):
        with Lab() as lab:
            say(f"{name}: requests a second" + f", {workers} workers" * (name == "stock"))
            guest = Side(lab, name).warm(workers=workers)
            counts = (2, 4, 6, 16) if name == "stock" else (16, 64, 128)
            rates.append([tools.best_rate(guest, counts, keep_alive=each)[0] for each in (True, False)])
    found["rate"], found["rate, new connections"] = map(max, zip(*rates, strict=True))
    with Lab() as lab:
        say(f"{name}: cold start with 200 ports")
        side = Side(lab, name)
        ports = side.ports(20)
        others = [Port(port.network, port.network.allocate()) for port in ports for _ in range(9)]
        side.cloud.save_all(others)
        side.plugger.plug([interface_of(port) for port in ports + others])
        side.cloud.ovn.nbctl("--wait=hv", "sync")
        tools.settle(tools.machine_cpu, 5)
        found["start"] = first_answers([port.guest for port in ports], lambda: side.start(wait=False), 0.05)
    with Lab() as lab:
        say(f"{name}: cloud-init against real Nova")
        side = Side(lab, name, Nova(lab))
        instance = side.nova.add_instance(user_data=b"#cloud-config\n", keys={"key": "ssh-ed25519 AAAA"})
        side.start()
        [port] = side.ports(1, instance_id=instance.id, project_id=instance.project_id)
        side.plug([port], 0.5)
        found["crawl"] = statistics.median(cloud_init.crawl(port.guest).seconds for _ in range(11))
    say(f"{name}: {found}")
    return found


def run(plot):
    ours, stock = _measure("doorstep"), _measure("stock")
    say("OVN alone")
    floors = {
        "plug": _ovn_alone(WIDE[:1], 1, PLUGS),
        "wide": _ovn_alone(WIDE, 1, 5),
        "burst": _ovn_alone(WIDE[:1], 20, 1),
    }
    table, gains = Table(("Measure", "Stock agent", "Doorstep", "Gain", "OVN alone")), {}
    for key, label, show in (
        ("plug", "Plug to first answer, new network", ms),
        ("wide", "The same with 1,700 subnets", ms),
        ("burst", "20 new networks at once, until the last answers", ms),
        ("plug, unbound", "With no binding beforehand: one new network", ms),
        ("wide, unbound", "With no binding beforehand: 1,700 subnets", ms),
        ("burst, unbound", "With no binding beforehand: 20 networks", ms),
        ("start", "Cold start with 200 ports, until all networks answer", ms),
        ("memory", "Memory (PSS), 21 networks", "{:.0f} MiB".format),
        ("processes", "Processes, 21 networks", str),
        ("rate", "Requests a second, connections kept", "{:,.0f}".format),
        ("rate, new connections", "Requests a second, a connection for each", "{:,.0f}".format),
        ("crawl", "A cloud-init crawl of real Nova", ms),
    ):
        gains[label] = ours[key] / stock[key] if key.startswith("rate") else stock[key] / ours[key]
        table.add(
            label, show(stock[key]), show(ours[key]), f"{gains[label]:.1f}x", ms(floors[key]) if key in floors else ""
        )
    for key, label in (("plug cpu", "1 subnet"), ("wide cpu", "1,700 subnets")):
        table.add(f"Doorstep's own CPU time for a port, {label}", "", ms(ours[key]), "", "")
    plot(gains)
    return table
