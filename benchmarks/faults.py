"""How soon service returns after a fault, and what a greedy guest costs its neighbour."""

import contextlib
import http.client
import itertools
import statistics
import time

from benchmarks import tools
from benchmarks.tools import Table, ms, seconds_until
from doorstep.common.errors import HostError
from doorstep.hypervisor.responder_control import counters
from lab.deployment import Deployment
from lab.faults import FAULTS
from lab.greed import WAYS, Scene
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.system import has_ended, kill, wait_until
from lab.usage import pss_mib


def _responder_answers(site):
    with contextlib.suppress(HostError):
        return counters(site.state)
    return None


def _end(site, program):
    pids = site.pids(program)
    kill(pids[0])
    wait_until(lambda: all(map(has_ended, pids)), "the process to end", interval=0.001)


def _seconds_until_steady(guest):
    """Until the answer that starts a clear second and a half. What a fault hit may serve on for a moment."""
    started, steady_since = time.monotonic(), None
    while steady_since is None or time.monotonic() - steady_since < 1.5:
        if time.monotonic() - started > 60:
            raise TimeoutError("service did not return")
        answer = guest.answer_or_none(timeout=0.25, connect_timeout=0.03)
        steady_since = (steady_since or time.monotonic()) if answer and answer.status == 200 else None
        time.sleep(0.015)
    return steady_since - started


def _recoveries(driver):
    found = {}
    with Lab() as lab:
        site = Deployment(lab, driver, InstantUpstream(lab))
        guest = site.boot().guest

        def until_served(fault):
            tools.settle(tools.machine_cpu, 3)
            fault(site)
            with guest.impatient():
                elapsed = _seconds_until_steady(guest)
            wait_until(lambda: site.report()["in_sync"] and not site.troubles(), "the repair")
            return elapsed

        for name, fault in {"HAProxy killed": lambda _: _end(site, "haproxy"), **FAULTS}.items():
            found[name] = max(until_served(fault) for _ in range(3))
        waits = []
        for _ in range(3):
            _end(site, "responder")
            waits.append(seconds_until(lambda: _responder_answers(site), "the responder"))
        found["responder killed"] = max(waits)
        waits = []
        for _ in range(5):
            port = site.boot()
            tools.settle(tools.machine_cpu, 3)
            site.cloud.unplug(port)
            waits.append(seconds_until(lambda port=port: port.mac not in "".join(site.flows()), "the flows to go", 0))
        found["an interface removed, until its flows are gone"] = max(waits)
    return found


def run(_):
    table = Table(("Fault (worst of 3, from when the part is back)", "`ovn`", "`ovs`"))
    ovn, ovs = _recoveries("ovn"), _recoveries("ovs")
    for name in ovn:
        table.add(name[0].upper() + name[1:], ms(ovn[name]), ms(ovs[name]))
    return table


def _neighbours_waits(scene, seconds=6):
    """Return the time that each of the neighbour's errands took, and how many failed."""
    waits, failed, deadline = [], 0, time.monotonic() + seconds
    for errand in itertools.cycle(scene.errands()):
        started = time.monotonic()
        if started > deadline:
            break
        try:
            errand()
        except (OSError, http.client.HTTPException):
            failed += 1
        waits.append(time.monotonic() - started)
        time.sleep(0.01)
    return waits, failed


def run_fairness(_):
    table = Table(("While one VM", "Its neighbour's median", "p99", "Failed", "Doorstep's memory"))
    with Lab() as lab:
        scene = Scene(lab, "ovs")
        for name, (misbehave, _counter) in {"does nothing": (contextlib.nullcontext, None), **WAYS}.items():
            tools.settle(tools.machine_cpu, 5)
            with misbehave(scene):
                waits, failed = _neighbours_waits(scene)
                memory = pss_mib(scene.site.pids())
            p99 = statistics.quantiles(waits, n=100, method="inclusive")[98]
            table.add(name, ms(statistics.median(waits)), ms(p99), f"{failed} of {len(waits)}", f"{memory:.0f} MiB")
            time.sleep(2)
    return table
