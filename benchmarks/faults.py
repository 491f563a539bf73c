"""How soon service returns after a fault, and what a greedy guest costs its neighbour."""

import contextlib
import statistics
import time

from benchmarks import tools
from benchmarks.tools import InstantUpstream, Table, ms, seconds_until
from doorstep.common.errors import HostError
from doorstep.common.system.responder_control import counters
from lab.deployment import Deployment
from lab.faults import FAULTS
from lab.guest import METADATA
from lab.site import Lab
from lab.system import has_ended, kill, wait_until
from lab.traffic import META_DATA, Poller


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


def run_fairness(_):
    table = Table(("While one guest", "Its neighbour's median", "p99", "Failed"))
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        greedy, neighbour = site.boot(), site.boot()

        def flood(*options):
            greedy.guest.run("wrk", "-t1", "-d6s", *options, f"http://{METADATA[4]}{META_DATA}")

        def hold(trickle):
            with contextlib.ExitStack() as stack:
                held = [stack.enter_context(greedy.guest.connect()) for _ in range(250)]
                for byte in b"GET /openstack HTTP/1.1\r\nX: 123":
                    for connection in held if trickle else ():
                        connection.send(bytes([byte]))
                    time.sleep(0.2)

        for name, misbehave in {
            "does nothing": lambda: time.sleep(6),
            "floods on 200 connections": lambda: flood("-c200"),
            "floods with new connections, 1,000 at a time": lambda: flood("-c1000", "-H", "Connection: close"),
            "holds 250 idle connections": lambda: hold(trickle=False),
            "trickles on 250 connections": lambda: hold(trickle=True),
        }.items():
            with Poller(neighbour.guest, neighbour.instance_id, pause=0.015) as poller:
                misbehave()
            p99 = statistics.quantiles(poller.latencies, n=100, method="inclusive")[98]
            table.add(
                name, ms(statistics.median(poller.latencies)), ms(p99), f"{len(poller.failures)} of {poller.requests}"
            )
            time.sleep(2)
    return table
