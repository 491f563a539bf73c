"""Doorstep beside neutron-ovn-agent, each on a fresh host."""

import contextlib
import statistics
from collections import defaultdict

from benchmarks import tools
from benchmarks.tools import Plugger, Table, first_answers, interface_of, ms, prepare, say
from lab.clouds import OvnCloud
from lab.clouds.base import Network, Port
from lab.instant import InstantUpstream
from lab.openstack.nova import Nova
from lab.openstack.stock_agent import StockAgent
from lab.site import Lab
from lab.system import processes_in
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
        namespaces = [self.cloud.host.namespace, *(StockAgent.namespaces() if self.name == "stock" else ())]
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
        rows = [row for port in ports for row in self.interfaces_for(port)]
        self.cloud.ovn.nbctl("--wait=hv", "sync")
        tools.settle(tools.machine_cpu, 3)
        return first_answers([port.guest for port in ports], lambda: self.plugger.plug(rows), interval)

    def interfaces_for(self, port):
        return [interface_of(port)]

    def remove_network_of(self, port):
        self.cloud.destroy(port)
        self.cloud.ovn.nbctl("--wait=hv", "ls-del", f"neutron-{port.network.id}")
        tools.settle(tools.machine_cpu, 3)

    def warm(self, **options):
        self.start(**options)
        [port] = self.ports(1)
        self.plug([port], 0.05)
        return port.guest


class OvnAlone(Side):
    """No agent: a ready-made server on the metadata port is plugged together with each guest."""

    def start(self):
        pass

    def interfaces_for(self, port):
        return [tools.ready_made_server(self.cloud.host, port.network, [port]), interface_of(port)]


def _one_at_a_time():
    """By side: median waits, and the agent's mean CPU time for a port, from before it exists.

    The sides take turns, so that a change in the machine's speed meets all alike. Each network is
    deleted before the next is made.
    """
    waits, costs = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as labs:
        kinds = {"doorstep": Side, "stock": Side, "alone": OvnAlone}
        sides = [kind(labs.enter_context(Lab()), name) for name, kind in kinds.items()]
        for side in sides:
            side.warm()
        for key, cidrs in (("plug", WIDE[:1]), ("wide", WIDE)):
            say(f"plugging one network of {len(cidrs)} subnets at a time")
            for side, suffix in [(side, suffix) for side in sides for suffix in ("", ", unbound")] * PLUGS:
                if suffix and side.name == "alone":
                    continue
                pids = side.pids() if side.name == "doorstep" else []
                before = cpu_seconds(pids)
                [port] = side.ports(1, cidrs, bound=not suffix)
                waits[side.name, key + suffix].append(side.plug([port]))
                costs[side.name, f"{key}{suffix} cpu"].append(cpu_seconds(pids) - before)
                side.remove_network_of(port)
    found = defaultdict(dict)
    for samples, average in ((waits, statistics.median), (costs, statistics.mean)):
        for (name, key), each in samples.items():
            found[name][key] = average(each)
    return found


def _measure(name):
    found = {}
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
    single = _one_at_a_time()
    ours, stock = (single[name] | _measure(name) for name in ("doorstep", "stock"))
    with Lab() as lab:
        say("OVN alone: 20 networks at once")
        alone = OvnAlone(lab, "alone")
        alone.warm()
        floors = single["alone"] | {"burst": alone.plug(alone.ports(20), 0.02)}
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
