"""Mixes faults under load, beside a greedy VM, and then hands one address from port to port."""

import argparse
import contextlib
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from doorstep.agent.plan.retirement import MOST_OLD_WORKERS
from lab import succession
from lab.churn import ABSENCES, reuse_cycles
from lab.crowd import CLOSED_NAME, EXPORTER_PORT, OPEN_NAME, Crowd
from lab.faults import FAULTS
from lab.greed import ECHO_PORT, WAYS, Scene
from lab.guards import RECOMMENDED
from lab.inbound import PORT, Listener
from lab.instant import SLOW_SECONDS, InstantUpstream
from lab.issuer import Issuer, ask
from lab.site import Lab
from lab.system import has_ended, kill, wait_until
from lab.usage import descriptors, pss_mib

GUESTS = 32
MOST_MIB = 200
_SECONDS_A_WAY = 3
_CUTTING = ("HAProxy killed", "namespace deleted", "links deleted")
_CALLER = "prometheus.example.org"


def _restart_agent(site, number):
    site.doorstep.stop(number)
    site.doorstep.start()


def _nova_outage(site, chance):
    site.nova.stop()
    time.sleep(chance.uniform(0.2, 3))
    site.nova.start()


def _nova_in_state(site, state, seconds):
    with site.nova.being(state):
        time.sleep(seconds)


def _port_churn(site):
    for port in [site.boot() for _ in range(3)]:
        site.cloud.destroy(port)


def _edit_channels(scene, chance):
    changes = {"protocol": chance.choice(["tcp", "udp", "http"]), "port": chance.randint(100, 999)}
    scene.site.set_channels(**scene.channels, edited=scene.channels["stream"] | changes)


def _pin_old_workers(scene):
    with contextlib.ExitStack() as stack:
        for number in range(MOST_OLD_WORKERS + 2):
            stack.enter_context(scene.greedy[0].guest.connect(ECHO_PORT))
            scene.site.set_channels(**scene.channels, edited=scene.channels["stream"] | {"port": 1000 + number})


def _freeze(site, pid):
    kill(pid, signal.SIGSTOP)
    _port_churn(site)
    wait_until(lambda: has_ended(pid), "the frozen process to be ended", 90)


def _freeze_old_worker(scene):
    site = scene.site
    with scene.greedy[0].guest.connect(ECHO_PORT):
        worker = site.haproxy.processes().current
        site.set_channels(**scene.channels, edited=scene.channels["stream"] | {"port": 1100 + worker % 1000})
        # The other guests' connections to it end first.
        wait_until(lambda: "fe=metadata" not in site.haproxy.ask("show sess", worker), "the worker to be idle", 90)
        _freeze(site, worker)


def _options_away(site, chance):
    file = site.doorstep.config_file
    content = file.read_text()
    chance.choice([file.unlink, lambda: file.write_text("")])()
    wait_until(lambda: "config_refused" in site.troubles(), "the refusal", 60)
    file.write_text(content)


def _restart_without_database(site):
    site.cloud.ovn.sb_server.stop()
    site.doorstep.stop(signal.SIGKILL)
    site.doorstep.start(wait=False)
    # By now the agent has given up waiting for a snapshot.
    time.sleep(7)
    site.cloud.ovn.sb_server.start()


def _faults(scene, chance):
    """No request may fail under these, but for those in _CUTTING, which take away what carries one in flight."""
    site = scene.site
    return {
        "agent stopped": lambda: _restart_agent(site, signal.SIGTERM),
        "agent killed": lambda: _restart_agent(site, signal.SIGKILL),
        "responder killed": lambda: kill(site.pids("responder")[0]),
        "HAProxy killed": lambda: kill(site.pids("haproxy")[0]),
        "Nova away": lambda: _nova_outage(site, chance),
        "Nova slow": lambda: _nova_in_state(site, "slow", SLOW_SECONDS),
        "Nova failing": lambda: _nova_in_state(site, "failing", chance.uniform(0.2, 1)),
        "Nova failing its checks": lambda: _nova_in_state(site, "failing_checks", 6),
        "ports come and go": lambda: _port_churn(site),
        "channels edited": lambda: _edit_channels(scene, chance),
        "old workers pinned": lambda: _pin_old_workers(scene),
        "old worker frozen": lambda: _freeze_old_worker(scene),
        "responder frozen": lambda: _freeze(site, site.pids("responder")[0]),
        "options file away": lambda: _options_away(site, chance),
        **({"no Southbound database at a restart": lambda: _restart_without_database(site)} if site.cloud.ovn else {}),
        **{name: lambda fault=fault: fault(site) for name, fault in FAULTS.items()},
    }


def _is_whole(site):
    with contextlib.suppress(OSError, ValueError):
        return site.report()["in_sync"] and not site.troubles() and site.pids("responder") and site.pids("haproxy")[1:]
    return False


def _usage(site):
    wait_until(lambda: _is_whole(site), "the host to be whole", 90)
    # For a moment, each program that the agent starts looks like a second agent.
    pids = wait_until(lambda: len(found := site.pids()) == 4 and found, "the agent to be alone", 90)
    return f"{pss_mib(pids):.0f} MiB", descriptors(pids)


def _peak_mib(site, stopping):
    peak = 0
    while not stopping.wait(0.5):
        with contextlib.suppress(OSError):
            # Until it has started, a child of the agent has the agent's name and the very same memory.
            pids = [site.doorstep.agent.pid, *site.pids("responder", "haproxy")]
            peak = max(peak, pss_mib(pids))
    return peak


def _be_greedy(scene, stopping):
    """Return how many ways the VM went through. A fault may cut one short."""
    done = 0
    for misbehave, _ in itertools.cycle(WAYS.values()):
        if stopping.wait(0.05):
            break
        with contextlib.suppress(OSError), misbehave(scene):
            stopping.wait(_SECONDS_A_WAY)
            done += 1
    return done


@contextlib.contextmanager
def _meanwhile(work, subject):
    """Yield the future of work(subject, stopping), which is done once this has ended."""
    stopping = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(work, subject, stopping)
        finally:
            stopping.set()


def _errands(scene):
    """Turn every feature on, and return what each guest is to do."""
    site, listener, issuer = scene.site, Listener(scene.site.doorstep), Issuer(scene.site.lab)
    issuer.enrol(site.doorstep)
    named = {"protocol": "http", "port": 80, "backends": [InstantUpstream(site.lab)]}
    scene.channels |= {
        "named": named | {"names": [OPEN_NAME], "networks": ["*"], "headers": {"X-Caller": "named {instance_id}"}},
        "closed": named | {"names": [CLOSED_NAME]},
        "resolver": {"protocol": "dns", "port": 53, "networks": ["*"]},
    }
    site.set_channels(**scene.channels)
    node = {"name": "node", "protocol": "tcp", "port": EXPORTER_PORT, "direction": "in", "callers": [_CALLER]}
    site.cloud.publish_channels({"node": node})
    network = site.cloud.network(api_channels=("node",))
    kinds = ["metadata"] * (GUESTS - 9) + ["named"] * 6 + ["resolver"] * 2
    # A third of them go the long way.
    policies = itertools.cycle((RECOMMENDED | {"user_data": "boot"}, {}, {}))
    errands = [(kind, site.boot(network, policy=next(policies))) for kind in kinds]
    issuer.place(holder := site.boot(network))
    wait_until(lambda: ask(holder.guest).status == 200, "the first identity token", 60, 1)
    caller = listener.authority.file, listener.certificate(_CALLER)
    scrapes = [
        ("scrape", port, f"{listener.name}:{PORT}", f"/channels/node/ports/{port.id}/metrics", *caller)
        for _, port in errands[:4]
    ]
    return [("token", holder), ("metadata", scene.neighbour), *errands, *scrapes]


def _of_guests(failures):
    """A scrape is a caller's request. It fails while the responder, which has the listener, is away."""
    return sum(count for what, count in failures.items() if not what.startswith("scrape"))


def _mix_faults(scene, crowd, chance, goes_on):
    """Return how many faults there were, how many requests failed in flight, and the crowd's counts."""
    site, faults, cut, count, due = scene.site, _faults(scene, chance), 0, 0, []
    counts = crowd.counts()
    while goes_on(sum(counts["requests"])):
        due = due or chance.sample(sorted(faults), len(faults))
        name, before = due.pop(), counts["failures"]
        faults[name]()
        for _ in range(2):
            crowd.wait_for_more()
            wait_until(lambda: _is_whole(site), f"the host to recover from: {name}", 90)
        # Some faults stop all traffic, and the guests need time between them to add up their requests.
        crowd.wait_for_more(100)
        counts, count = crowd.counts(), count + 1
        failures = counts["failures"] - before
        # Each guest has one request in flight.
        cut += min(_of_guests(failures), GUESTS + 1) if name in _CUTTING else 0
        progress = f"{site.cloud.driver}: {name}, {sum(counts['requests']):,} requests"
        print(progress + f", failed: {dict(failures)}" * bool(failures), file=sys.stderr)
    return count, cut, counts


def soak(driver, seconds, requests, cycles, chance):
    """Return the figures, and whether the promises held."""
    with Lab() as lab:
        scene = Scene(lab, driver)
        site, errands = scene.site, _errands(scene)
        at_start, deadline = _usage(site), time.monotonic() + seconds
        with (
            _meanwhile(_peak_mib, site) as peak,
            _meanwhile(_be_greedy, scene) as ways,
            Crowd(errands) as crowd,
        ):
            count, cut, counts = _mix_faults(
                scene, crowd, chance, lambda done: done < requests and time.monotonic() < deadline
            )
        for port in [*({port for _, port, *_ in errands} - {scene.neighbour}), *reversed(scene.greedy)]:
            site.cloud.destroy(port)
        before_churn = _usage(site)
        with _meanwhile(_peak_mib, site) as churn_peak:
            churn = reuse_cycles(site, cycles, chance)
            ways_and_absences = itertools.product(succession.WAYS.values(), ABSENCES.values())
            successions = [succession.succeed(site, *each) for each in ways_and_absences]
        churn.wrong += [answer for each in successions for answer in each.wrong]
        at_end = _usage(site)
    done, failed = sum(counts["requests"]), _of_guests(counts["failures"])
    scrapes = sum(count for count, (kind, *_) in zip(counts["requests"], errands, strict=True) if kind == "scrape")
    wrong, most = counts["wrong"].total() + len(churn.wrong), max(peak.result(), churn_peak.result())
    for answer in [*counts["wrong"], *churn.wrong][:10]:
        print(f"{driver}: wrong answer: {answer}", file=sys.stderr)
    usages = at_start, before_churn, at_end
    figures = {
        "Faults": count,
        "Ways that the greedy VM went through": ways.result(),
        "Requests": f"{done:,}",
        "Failed in flight when HAProxy or the gateway was destroyed": cut,
        "Failed under any other fault": failed - cut,
        "Scrapes that failed": f"{counts['failures'].total() - failed:,} of {scrapes:,}",
        "Reuse cycles, and answers checked in them": f"{churn.cycles:,}, {churn.answers:,}",
        "Successions, and those that reached HAProxy": f"{len(successions)}, {sum(s.reached for s in successions)}",
        "Wrong answers": wrong,
        "Memory (PSS): peak": f"{most:.0f} MiB",
        "Memory: start, after the faults, after the cycles": ", ".join(usage[0] for usage in usages),
        "Descriptors: the same": ", ".join(str(usage[1]) for usage in usages),
    }
    is_enough = done >= requests or requests == float("inf")
    return figures, is_enough and not wrong and failed == cut and most < MOST_MIB


def main():
    parser = argparse.ArgumentParser(prog="./run soak", description=__doc__)

    def add_number(name, most, meaning, default=None):
        parser.add_argument(name, type=int, default=default, choices=range(1, most + 1), metavar="N", help=meaning)

    parser.add_argument("--seed", type=int, default=1)
    add_number("--seconds", 86400, "of faults, for each driver: 120, or at most 3600 with --requests")
    add_number("--requests", 10**9, "go on until this many, over all the drivers")
    add_number("--cycles", 100_000, "of reuse, for each driver", default=200)
    parser.add_argument("--driver", choices=["ovn", "ovs"], help="both by default")
    arguments = parser.parse_args()
    drivers = [arguments.driver] if arguments.driver else ["ovn", "ovs"]
    seconds = arguments.seconds or (3600 if arguments.requests else 120)
    requests = arguments.requests / len(drivers) if arguments.requests else float("inf")
    results = [soak(driver, seconds, requests, arguments.cycles, random.Random(arguments.seed)) for driver in drivers]
    print(f"| Measure | {' | '.join(f'`{driver}`' for driver in drivers)} |\n|{' --- |' * (len(drivers) + 1)}")
    for name in results[0][0]:
        print(f"| {name} | {' | '.join(str(figures[name]) for figures, _ in results)} |")
    return 0 if all(held for _, held in results) else 1


if __name__ == "__main__":
    sys.exit(main())
