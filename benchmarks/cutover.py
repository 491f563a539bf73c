"""How long a polling guest goes unanswered when its host moves to Doorstep, and back."""

from benchmarks.tools import Table, ms
from lab.cutover import StockHost, Watch
from lab.openstack.stock_agent import PROGRAMS
from lab.site import Lab


def _worst(program, rounds=3):
    """For each direction: the longest gap, and the most requests that failed or were answered wrongly."""
    found = {"takeover": [], "rollback": []}
    with Lab() as lab:
        site = StockHost(lab, program)
        for _ in range(rounds):
            for name, move in (("takeover", site.take_over), ("rollback", site.roll_back)):
                with Watch(site.port) as watch:
                    done = move()
                    if done.returncode:
                        raise RuntimeError(f"{name} failed: {done.stderr}")
                found[name].append((watch.gap, watch.failures, len(watch.wrong)))
    return {name: tuple(map(max, zip(*each, strict=True))) for name, each in found.items()}


def run(_):
    table = Table(("Stock agent", "Move (worst of 3)", "Gap", "Failed requests", "Wrong answers"))
    for program in PROGRAMS:
        for name, (gap, failures, wrong) in _worst(program).items():
            table.add(f"`{program}`", name, ms(gap), failures, wrong)
    return table
