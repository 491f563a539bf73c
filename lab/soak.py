"""Mixes faults under load for a bounded time, then hands one address from port to port."""

import argparse
import contextlib
import random
import signal
import sys
import threading
import time
from collections import Counter

from lab.backends import Echo
from lab.churn import reuse_cycles
from lab.deployment import Deployment
from lab.faults import FAULTS
from lab.site import Lab
from lab.system import kill, wait_until
from lab.traffic import Poller
from lab.usage import descriptors, pss_mib

GUESTS = 6


def _restart_agent(site, number):
    site.doorstep.stop(number)
    site.doorstep.start()


def _nova_outage(site, chance):
    site.nova.stop()
    threading.Event().wait(chance.uniform(0.2, 3))
    site.nova.start()


def _port_churn(site):
    for port in [site.boot() for _ in range(3)]:
        site.cloud.destroy(port)


def _faults(site, chance):
    """Those under which no request may fail, and those that take away what carries a request in flight."""
    echo = Echo(site.lab)

    def edit_channels():
        protocol = chance.choice(["tcp", "udp", "http"])
        site.set_channels(
            one={"protocol": protocol, "port": chance.randint(100, 999), "backends": [echo], "networks": ["*"]}
        )

    hitless = {
        "agent stopped": lambda: _restart_agent(site, signal.SIGTERM),
        "agent killed": lambda: _restart_agent(site, signal.SIGKILL),
        "responder killed": lambda: kill(site.pids("responder")[0]),
        "Nova away": lambda: _nova_outage(site, chance),
        "ports come and go": lambda: _port_churn(site),
        "channels edited": edit_channels,
    }
    hitless |= {name: lambda fault=fault: fault(site) for name, fault in FAULTS.items()}
    cutting = {
        "HAProxy killed": lambda: kill(site.pids("haproxy")[0]),
        **{name: hitless.pop(name) for name in ("namespace deleted", "links deleted")},
    }
    return hitless, cutting


def _is_whole(site):
    with contextlib.suppress(OSError, ValueError):
        return site.report()["in_sync"] and not site.troubles() and len(site.pids()) == 4
    return False


def _usage(site):
    wait_until(lambda: _is_whole(site), "the host to be whole", 90)
    # For a moment, each program that the agent starts looks like a second agent.
    pids = wait_until(lambda: len(found := site.pids()) == 4 and found, "the agent to be alone")
    return f"{pss_mib(pids):.0f} MiB", descriptors(pids)


def soak(driver, seconds, cycles, chance):
    """Returns the figures, and whether the promises held."""
    with Lab() as lab, contextlib.ExitStack() as stack:
        site = Deployment(lab, driver)
        ports = [site.boot() for _ in range(GUESTS)]
        site.cloud.add_subport(ports[0], site.cloud.network(), 5)
        hitless, cutting = _faults(site, chance)
        pollers = [
            stack.enter_context(
                Poller(port.guest, port.instance_id, (4, 6)[number % 2], 0.03, most_seconds=seconds + 600)
            )
            for number, port in enumerate(ports)
        ]
        at_start, failed, count, deadline = _usage(site), Counter(), 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            name, fault = chance.choice(sorted((hitless | cutting).items()))
            before = sum(len(poller.failures) for poller in pollers)
            fault()
            for _ in range(2):
                for poller in pollers:
                    poller.wait_for_more(2)
                wait_until(lambda: _is_whole(site), f"the host to recover from: {name}", 90)
            failed[name] += sum(len(poller.failures) for poller in pollers) - before
            count += 1
            print(f"{driver}: {name}" + f", {failed[name]} failed so far" * bool(failed[name]), file=sys.stderr)
        stack.close()
        before_churn = _usage(site)
        churn = reuse_cycles(site, cycles, chance)
        at_end = _usage(site)
    cut = sum(failed[name] for name in cutting)
    wrong = sum(len(poller.wrong) for poller in pollers) + len(churn.wrong)
    figures = {
        "Faults": count,
        "Requests": f"{sum(poller.requests for poller in pollers):,}",
        "Failed in flight when HAProxy or the gateway was destroyed": cut,
        "Failed under any other fault": failed.total() - cut,
        "Reuse cycles, and answers checked in them": f"{churn.cycles:,}, {churn.answers:,}",
        "Wrong answers": wrong,
        "Memory (PSS): start, after the faults, after the cycles": ", ".join(
            u[0] for u in (at_start, before_churn, at_end)
        ),
        "Descriptors: the same": ", ".join(str(u[1]) for u in (at_start, before_churn, at_end)),
    }
    return figures, not wrong and failed.total() == cut


def main():
    parser = argparse.ArgumentParser(prog="./run soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--seconds", type=int, default=120, choices=range(1, 86401), metavar="N", help="of faults, for each driver"
    )
    parser.add_argument(
        "--cycles", type=int, default=1000, choices=range(1, 100_001), metavar="N", help="of reuse, for each driver"
    )
    parser.add_argument("--driver", choices=["ovn", "ovs"], help="both by default")
    arguments = parser.parse_args()
    drivers = [arguments.driver] if arguments.driver else ["ovn", "ovs"]
    results = [soak(driver, arguments.seconds, arguments.cycles, random.Random(arguments.seed)) for driver in drivers]
    print(f"| Measure | {' | '.join(f'`{driver}`' for driver in drivers)} |\n|{' --- |' * (len(drivers) + 1)}")
    for name in results[0][0]:
        print(f"| {name} | {' | '.join(str(figures[name]) for figures, _ in results)} |")
    return 0 if all(held for _, held in results) else 1


if __name__ == "__main__":
    sys.exit(main())
