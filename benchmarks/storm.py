"""A hundred guests run cloud-init at once, against real Nova as Kolla builds it, and real Neutron behind it."""

import math
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchmarks import tools
from benchmarks.tools import Plugger, Table, interface_of, prepare, say
from lab.clouds import OvnCloud
from lab.clouds.base import PROJECT, Port
from lab.guards import RECOMMENDED
from lab.openstack.kolla_nova import KollaNova
from lab.openstack.neutron import Neutron
from lab.openstack.stock_agent import StockAgent
from lab.ovn import OvnCentral
from lab.site import Lab
from lab.system import ip, wait_until
from lab.traffic import META_DATA
from lab.vm import cloud_init

GUESTS, WORKERS = 100, 4
CIDR = "10.0.0.0/24"
# A storm that outlasts Nova's cache feeds itself, and may go on for many minutes.
MOST_SECONDS = 60
SIDES = {
    "Stock agent": lambda cloud, nova: StockAgent(cloud.host, nova, cloud.ovn),
    "Stock agent, 4 workers": lambda cloud, nova: StockAgent(cloud.host, nova, cloud.ovn, workers=4),
    "Stock agent, 16 workers": lambda cloud, nova: StockAgent(cloud.host, nova, cloud.ovn, workers=16),
    "Doorstep": lambda cloud, nova: cloud.doorstep(nova=nova),
    "Doorstep, recommended policy": lambda cloud, nova: cloud.doorstep(
        nova=nova, sections={"metadata_policy": RECOMMENDED}
    ),
}


def _user_data(instance_id):
    return f"#cloud-config\nfinal_message: {instance_id}\n".encode()


def _add_ports(neutron):
    """Each belongs to an instance, and has the project's default security group for Nova to look up."""
    tenant = neutron.client(PROJECT)
    network = tenant.network(CIDR)
    wanted = [
        {"network_id": network["id"], "device_owner": "compute:nova", "device_id": str(uuid.uuid4())}
        for _ in range(GUESTS)
    ]
    return tenant.call("POST", "ports", {"ports": wanted})["ports"]


def _cidrs(record):
    return [f"{fixed['ip_address']}/{CIDR.partition('/')[2]}" for fixed in record["fixed_ips"]]


def _start_nova(lab, neutron, records):
    """Every worker has done its first look-up, for an instance that is none of the guests."""
    nova = KollaNova(lab, neutron, WORKERS)
    for record in records:
        instance_id = record["device_id"]
        nic = {"id": record["id"], "mac": record["mac_address"], "network_id": record["network_id"]}
        details = {"user_data": _user_data(instance_id), "keys": {"key": "ssh-ed25519 AAAA"}}
        nova.add_instance(instance_id, PROJECT, ports=[nic | {"cidrs": _cidrs(record)}], **details)
    other = nova.add_instance()

    def all_have_answered():
        nova.empty_cache()
        with ThreadPoolExecutor(4 * WORKERS) as pool:
            list(pool.map(lambda _: nova.request(other, META_DATA), range(4 * WORKERS)))
        return len({entry.worker for entry in nova.access_log.entries() if entry.instance_id == other.id}) == WORKERS

    wait_until(all_have_answered, "each of Nova's workers to answer", 120)
    return nova


def _start_host(lab, name, nova, records):
    """Return the ports, once each guest is served."""
    cloud = OvnCloud(lab)
    # Every side asks the same Nova, which is in another lab.
    ip(f"route add {nova.address} via {lab.address}", namespace=cloud.host.namespace)
    network = cloud.network(CIDR)
    ports = [Port(network, _cidrs(each), each["mac_address"], each["id"], each["device_id"]) for each in records]
    cloud.save_all(ports)
    SIDES[name](cloud, nova)
    Plugger(cloud.host).plug([interface_of(prepare(cloud, port)) for port in ports])
    for port in ports:
        port.guest.wait_served("/", within=120)
    return ports


def _is_whole(crawl, port):
    """cloud-init goes on without a document that it could not fetch."""
    return (
        crawl is not None
        and (crawl.instance_id, crawl.user_data) == (port.instance_id, _user_data(port.instance_id))
        and all((crawl.public_keys, crawl.network_data, (crawl.ec2_metadata or {}).get("security-groups")))
    )


def _measure(name, nova, neutron, records):
    with Lab() as lab:
        say(f"{name}: starting {GUESTS} guests")
        ports = _start_host(lab, name, nova, records)
        nova.empty_cache()
        tools.settle(tools.machine_cpu, 3)
        say(f"{name}: crawling")
        marks = [(log, len(log.entries())) for log in (nova.access_log, neutron.access_log)]
        results = cloud_init.crawl_together([port.guest for port in ports], MOST_SECONDS)
        # Nova may still be at work for a guest that has given up.
        tools.settle(tools.machine_cpu, 3)
        at_nova, at_neutron = (log.entries()[mark:] for log, mark in marks)
    instances = {port.instance_id for port in ports}
    asked = [entry for entry in at_nova if entry.instance_id in instances]
    last = max(seconds for seconds, _ in results)
    served = sum(_is_whole(crawl, port) for (_, crawl), port in zip(results, ports, strict=True))
    unfinished = sum(math.isinf(seconds) for seconds, _ in results)
    found = {
        "Until the last has finished or failed": f"Over {MOST_SECONDS} s" if unfinished else f"{last:.1f} s",
        "Guests that got all their data": served,
        "Guests that failed": GUESTS - served - unfinished,
        f"Guests still crawling after {MOST_SECONDS} s": unfinished,
        "Requests that Nova answered": f"{len(asked):,}",
        "Calls that reached Neutron": f"{len(at_neutron):,}",
    }
    say(f"{name}: {found}")
    return found


def run(_):
    with Lab() as lab:
        say(f"starting Neutron and Nova with {GUESTS} instances")
        neutron = Neutron(lab, OvnCentral(lab))
        records = _add_ports(neutron)
        nova = _start_nova(lab, neutron, records)
        sides = [_measure(name, nova, neutron, records) for name in SIDES]
    table = Table((f"{GUESTS} guests at once", *SIDES))
    for label in sides[0]:
        table.add(label, *(side[label] for side in sides))
    return table
