"""Run `doorstep rehearse`."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from doorstep.cli import output
from doorstep.cli.rehearsal import bypass, verdicts
from doorstep.cli.rehearsal.dry_plan import dry_plan
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Nova, Settings
from doorstep.common.contracts.rehearsal import Rehearsal
from doorstep.common.contracts.troubles import Trouble
from doorstep.health import nova
from doorstep.health.nova import Instance
from doorstep.health.nova_client import NovaClient

# A whole fleet may rehearse at once, against a Nova that is serving guests.
_AT_ONCE = 2


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    rehearsal = rehearse(source.load())
    is_safe = not (rehearsal.lost or rehearsal.troubles)
    if arguments.json:
        output.show_json({"safe": is_safe, **msgspec.to_builtins(rehearsal)})
    else:
        _show(rehearsal, is_safe)
    return 0 if is_safe else 1


def rehearse(settings: Settings) -> Rehearsal:
    plan = dry_plan(settings)
    statuses: dict[Instance, int | None] = {}
    trouble, notes = None, list(bypass.notes(plan))
    notes += [f"port {port.port_id} would be served in part: {each}" for port in plan.served for each in port.omissions]
    if settings.metadata_dir:
        notes.append("metadata_dir stands in for Nova; `doorstep check` reads its folders")
    else:
        instances = {Instance(port.instance_id, port.project_id) for port in plan.served if port.instance_id}
        statuses, trouble, failures = _ask_nova(settings.nova, sorted(instances))
        notes += failures
    knows_any = 200 in statuses.values()
    ports = [verdicts.of_served(port, statuses, knows_any) for port in plan.served]
    ports += [verdicts.of_skipped(port, plan.switch) for port in plan.skipped]
    ports.sort(key=lambda port: (port.lost, port.port_id))
    return Rehearsal(driver=plan.driver, ports=tuple(ports), troubles=(trouble,) if trouble else (), notes=tuple(notes))


def _ask_nova(
    settings: Nova, instances: list[Instance]
) -> tuple[dict[Instance, int | None], Trouble | None, list[str]]:
    client, secrets = NovaClient.direct(settings), settings.secrets
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        statuses = dict(
            zip(instances, pool.map(partial(nova.signed_status, client.ask, secrets), instances), strict=True)
        )
    trouble = None if 200 in statuses.values() else nova.judge(client.ask, secrets, instances[:1])
    return statuses, trouble, [f"Nova at {address} failed: {why}" for address, why in client.failures.items()]


def _show(rehearsal: Rehearsal, is_safe: bool) -> None:
    ports, verdict = rehearsal.ports, "Safe" if is_safe else "Not safe"
    output.say(f"{verdict}: {len(rehearsal.lost)} of {len(ports)} ports would lose metadata, driver {rehearsal.driver}")
    for trouble in rehearsal.troubles:
        output.say(f"  {trouble.code}: {trouble.message}")
    for note in rehearsal.notes:
        output.say(f"  note: {note}")
    rows = [
        [each.port_id, each.instance_id, _yes(each.served), each.nova_status, _yes(each.lost), each.reason]
        for each in ports
    ]
    if rows:
        output.say()
        output.show_table(["PORT", "INSTANCE", "SERVED", "NOVA", "LOST", "REASON"], rows)


def _yes(fact: bool) -> str:
    return "yes" if fact else "no"
