"""Doorstep beside the metadata_path extension, under the real neutron-openvswitch-agent."""

import statistics

from benchmarks import tools
from benchmarks.tools import Table, first_answers, ms, say
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory
from lab.agent import Doorstep
from lab.clouds.base import PROJECT, new_id
from lab.guest import Guest
from lab.host import Host
from lab.instant import InstantUpstream
from lab.openstack.neutron import Neutron
from lab.openstack.ovs_agent import OvsAgent, plug
from lab.site import Lab
from lab.system import has_ended, wait_until
from lab.traffic import Poller

CHURN, BATCH = 100, 20


def _plug_idle(host, neutron, ports):
    words = []
    for port in ports:
        ids = f"external_ids:iface-id={port['id']}", f'external_ids:attached-mac="{port["mac_address"]}"'
        name = f"tap{port['id'][:11]}"
        words += ["--", "add-port", "br-int", name, "--", "set", "Interface", name, "type=internal", *ids]
    host.vsctl(*words)
    for port in ports:
        neutron.wait_active(port)


def _rate_with_room(doorstep, guest):
    """By default a VM has 16 requests at Nova, and its others wait their turn in the responder."""
    haproxy = Master(StateDirectory(doorstep.sections["DEFAULT"]["state_path"]), timeout=30)
    worker = haproxy.processes().current
    doorstep.configure(nova_concurrency=1024)
    wait_until(lambda: has_ended(worker), "the reload", 60)
    return tools.best_rate(guest, (16, 64, 128))[0]


def _measure(lab, neutron, extension):
    host, nova, tenant = Host(lab), InstantUpstream(lab), neutron.client(PROJECT)
    agent = OvsAgent(host, neutron, (extension,), "noop", nova, {"agent": {"polling_interval": 1}})
    doorstep = Doorstep(host, nova, **tools.UNLIMITED) if extension == "doorstep" else None
    network = tenant.network("10.0.0.0/24")

    def bound():
        return neutron.bind(tenant.create("port", network_id=network["id"]), host, new_id())

    say(f"{extension}: plugging")
    waits = []
    for _ in range(8):
        port = bound()
        guest = Guest(host, port["mac_address"], tenant.cidrs(port))
        # Both are plugged at the same point of the agent's polling loop.
        agent.wait_idle()
        with guest.impatient():
            waits.append(first_answers([guest], lambda guest=guest, port=port: plug(guest, port), 0.01))
    agent.wait_idle()
    rates = [tools.best_rate(guest, (16, 64, 128))[0]]
    say(f"{extension}: {CHURN} ports come and go")
    others = [bound() for _ in range(CHURN)]
    batches = [others[start : start + BATCH] for start in range(0, CHURN, BATCH)]
    with Poller(guest, port["device_id"], pause=0.01) as poller:
        for batch in batches:
            _plug_idle(host, neutron, batch)
            host.vsctl(*(word for each in batch for word in ("--", "del-port", f"tap{each['id'][:11]}")))
            agent.wait_idle()
    say(f"{extension}: {CHURN} ports stay")
    _plug_idle(host, neutron, others)
    port = bound()
    guest = Guest(host, port["mac_address"], tenant.cidrs(port))
    plug(guest, port)
    neutron.wait_active(port)
    agent.wait_idle()
    rates.append(tools.best_rate(guest, (16, 64, 128))[0])
    shown = [f"{rate:,.0f}" for rate in rates]
    shown.append(f"{_rate_with_room(doorstep, guest):,.0f}" if doorstep else "")
    agent.stop()
    host.vswitchd.stop()
    failed = len(poller.failures) + len(poller.wrong)
    # The first plug warms the agent.
    return ms(statistics.median(waits[1:])), *shown, f"{failed:,} of {poller.requests:,}"


def run(_):
    table = Table(("Measure", "`metadata_path`", "Doorstep"))
    with Lab() as lab:
        neutron = Neutron(lab)
        theirs, ours = (_measure(lab, neutron, extension) for extension in ("metadata_path", "doorstep"))
    labels = "Plug to first answer", "Requests a second, 8 ports", f"Requests a second, {CHURN + 9} ports"
    labels += "The same with `nova_concurrency = 1024`", f"Requests failed while {CHURN} ports come and go"
    for row in zip(labels, theirs, ours, strict=True):
        table.add(*row)
    return table
