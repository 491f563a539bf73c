"""Runs the suites, and with --write puts each one's table in its place in the manual."""

import argparse
import re
from pathlib import Path

from benchmarks import (
    channels,
    commands,
    cutover,
    faults,
    fleet,
    identity,
    idle,
    memory,
    policy,
    scale,
    services,
    southbound,
    storm,
    versus_haproxy,
    versus_metadata_path,
    versus_ovn_agent,
)
from benchmarks.tools import say

DOCS = Path(__file__).parent.parent / "docs"
SUITES = {
    "ovn": versus_ovn_agent.run,
    "ovs": versus_metadata_path.run,
    "bare": versus_haproxy.run,
    "memory": memory.run,
    "storm": storm.run,
    "scale": scale.run,
    "southbound": southbound.run,
    "idle": idle.run,
    "trunks": scale.run_trunks,
    "channels": channels.run,
    "names": services.run_names,
    "resolver": services.run_resolver,
    "inbound": services.run_inbound,
    "policy": policy.run,
    "identity": identity.run,
    "faults": faults.run,
    "fairness": faults.run_fairness,
    "cutover": cutover.run,
    "fleet": fleet.run,
    "commands": commands.run,
}


def plot(gains):
    import matplotlib.pyplot as pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "doorstep"}
    figure, axes = pyplot.subplots(figsize=(9, 3.8), layout="constrained")
    axes.bar_label(axes.barh(list(gains), list(gains.values()), color="#2a6f97"), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Times better than neutron-ovn-agent", xlim=(0, 1.12 * max(gains.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})


def write(name, markdown):
    page = DOCS / "benchmarks.md"
    place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, count = place.subn(lambda found: found[1] + markdown + found[2], page.read_text())
    if count != 1:
        raise SystemExit(f"{page} has no place for the {name} table")
    page.write_text(text)


def main():
    parser = argparse.ArgumentParser(prog="./run bench", description="Measure Doorstep. Use an otherwise idle machine.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--write", action="store_true", help="put the tables and the plot in docs/")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    for name in arguments.suites or SUITES:
        say(f"== {name}")
        markdown = SUITES[name](plot if arguments.write else lambda _: None).markdown()
        print(f"\n{markdown}", flush=True)
        if arguments.write:
            write(name, markdown)


main()
