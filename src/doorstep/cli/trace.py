"""doorstep trace"""

import argparse
from dataclasses import asdict

from doorstep.cli import output
from doorstep.cli.diagnosis import trace
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts.table import Json
from doorstep.common.health import agent_report
from doorstep.common.ovsdb.local import LocalDatabase
from doorstep.common.system.state import StateDirectory


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    settings = source.load()
    directory = StateDirectory(settings.state_path)
    report = agent_report.live(directory) or agent_report.saved(directory)
    if report["pid"] is None:
        output.warn("the agent is not running, so this follows the port as it was last set up")
    switch = LocalDatabase(settings.ovsdb).connect()
    traces: list[Json] = [
        {
            "port_id": port["port_id"],
            "steps": [asdict(step) for step in trace.Trace(settings, switch, report, port, arguments.channel).steps()],
        }
        for port in trace.matching_ports(report, switch, arguments.guest)
    ] or [{"port_id": None, "steps": [asdict(trace.no_such_port(arguments.guest))]}]
    ok = all(each["steps"][-1]["ok"] for each in traces)
    if arguments.json:
        output.show_json({"ok": ok, "traces": traces})
    else:
        _show(traces)
    return 0 if ok else 1


def _show(traces: list[Json]) -> None:
    for number, each in enumerate(traces):
        if number:
            output.say()
        if each["port_id"]:
            output.say(f"Port {each['port_id']}")
        width = max(len(step["name"]) for step in each["steps"])
        for step in each["steps"]:
            output.say(f"  {'ok' if step['ok'] else 'BROKEN':6}  {step['name']:{width}}  {step['finding']}")
        last = each["steps"][-1]
        output.say("Every step works." if last["ok"] else f"Broken at {last['name']}. To fix: {last['remedy']}.")
