"""How long the read-only commands take, from start to exit, on a host that is serving."""

import statistics
import time

from benchmarks import tools
from benchmarks.scale import populate
from benchmarks.tools import Plugger, Table, ms
from lab.agent import COMMAND
from lab.deployment import Deployment
from lab.greed import add_largest_trunk, has_its_trunk
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.system import wait_until
from lab.usage import pss_mib

RUNS = 11


def _median_seconds(site, words):
    options = () if words[0].startswith("-") else ("--config-file", site.doorstep.config_file)
    times = []
    for _ in range(RUNS):
        started = time.monotonic()
        site.host.run(COMMAND, *words, *options)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def _fill(site, parent):
    """Give the port the largest trunk, and open as many channels to everyone as a host takes."""
    add_largest_trunk(site.cloud, parent, site.cloud.network("10.64.0.0/16"))
    wait_until(lambda: has_its_trunk(parent), "the trunk", 120)
    keys = {"protocol": "udp", "backends": [site.nova], "networks": ["*"]}
    site.set_channels(200, **{f"c{number}": keys | {"port": 1000 + number} for number in range(1000)})


def _measure(driver, networks, ports, is_full=False):
    with Lab() as lab:
        site = Deployment(lab, driver, InstantUpstream(lab))
        port = site.boot()
        if ports > 1:
            populate(site, Plugger(site.host), networks - 1, ports - 1)
        if is_full:
            _fill(site, port)
        tools.settle(tools.machine_cpu, 5)
        lines = (["--version"], ["check"], ["status"], ["status", "--json"], ["trace", port.id], ["port", "list"])
        times = {f"`doorstep {' '.join(words)}`": ms(_median_seconds(site, words)) for words in lines}
        found = {label.replace(port.id, "PORT"): value for label, value in times.items()}
        return found | {"The host's memory (PSS)": f"{pss_mib(site.pids()):.0f} MiB"}


def run(_):
    table = Table(("Command", "1 port", "100 ports", "2,500 ports"))
    hosts = _measure("ovn", 1, 1), _measure("ovn", 20, 100), _measure("ovs", 20, 2500, is_full=True)
    for label in hosts[0]:
        table.add(label, *(host[label] for host in hosts))
    return table
