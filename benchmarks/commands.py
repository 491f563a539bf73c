"""How long the read-only commands take, from start to exit, on a host that is serving."""

import statistics
import time

from benchmarks import tools
from benchmarks.scale import populate
from benchmarks.tools import Plugger, Table, ms
from lab.agent import COMMAND
from lab.deployment import Deployment
from lab.instant import InstantUpstream
from lab.site import Lab

RUNS = 11


def _median_seconds(site, words):
    options = () if words[0].startswith("-") else ("--config-file", site.doorstep.config_file)
    times = []
    for _ in range(RUNS):
        started = time.monotonic()
        site.host.run(COMMAND, *words, *options)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def _measure(networks, ports):
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        port = site.boot()
        if ports > 1:
            populate(site, Plugger(site.host), networks - 1, ports - 1)
        tools.settle(tools.machine_cpu, 5)
        lines = (["--version"], ["check"], ["status"], ["status", "--json"], ["trace", port.id], ["port", "list"])
        return {" ".join(words).replace(port.id, "PORT"): ms(_median_seconds(site, words)) for words in lines}


def run(_):
    table = Table(("Command", "1 port", "100 ports, 20 networks"))
    small, usual = _measure(1, 1), _measure(20, 100)
    for line in small:
        table.add(f"`doorstep {line}`", small[line], usual[line])
    return table
