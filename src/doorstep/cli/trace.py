"""Run `doorstep trace`."""

import argparse

from doorstep.cli import output
from doorstep.cli.diagnosis import trace
from doorstep.cli.diagnosis.steps import Step
from doorstep.common.config.loader import ConfigSource
from doorstep.health import agent_report
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    settings = source.load()
    directory = StateDirectory(settings.state_path)
    report = agent_report.live(directory) or agent_report.saved(directory)
    if report.pid is None:
        output.warn("the agent is not running, so this follows the port as it was last set up")
    switch = LocalDatabase(settings.ovsdb).connect()
    traces: list[tuple[str | None, list[Step]]] = [
        (port.port_id, list(trace.steps(settings, switch, report, port, arguments.channel)))
        for port in trace.matching_ports(report, switch, arguments.guest)
    ] or [(None, [trace.no_such_port(arguments.guest)])]
    ok = all(steps[-1].ok for _, steps in traces)
    if arguments.json:
        output.show_json({"ok": ok, "traces": [{"port_id": port_id, "steps": steps} for port_id, steps in traces]})
    else:
        for number, (port_id, steps) in enumerate(traces):
            if number:
                output.say()
            _show(port_id, steps)
    return 0 if ok else 1


def _show(port_id: str | None, steps: list[Step]) -> None:
    if port_id:
        output.say(f"Port {port_id}")
    width = max(len(step.name) for step in steps)
    for step in steps:
        output.say(f"  {'ok' if step.ok else 'BROKEN':6}  {step.name:{width}}  {step.finding}")
    last = steps[-1]
    output.say("Every step works." if last.ok else f"Broken at {last.name}. To fix: {last.remedy}.")
