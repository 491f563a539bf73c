"""Says why OVN dropped a packet. A flow's cookie is the start of the UUID of its logical flow."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from doorstep.config.settings import Settings
from doorstep.diagnosis.switch_trace import Journey, Rule
from doorstep.errors import DoorstepError
from doorstep.model.switch import Switch
from doorstep.ovsdb import database
from doorstep.ovsdb.resolver import resolve
from doorstep.sources.ovn import southbound

_FIRST_INGRESS_TABLE = 8
_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Drop:
    # OVN's name for the stage, such as ls_in_acl. Empty if it is not known.
    stage: str = ""
    match: str = ""
    security_groups: tuple[str, ...] = ()

    @property
    def is_acl(self) -> bool:
        return "_acl" in self.stage

    @property
    def is_port_security(self) -> bool:
        return "port_sec" in self.stage


def explain(settings: Settings, switch: Switch, port_id: str, journey: Journey) -> Drop:
    rule = next((each for each in reversed(journey.rules) if each.cookie), None)
    if rule is None:
        return Drop()
    binding = _select("Port_Binding", ["external_ids"], logical_port=port_id)
    columns = ["_uuid", "external_ids", "match"]
    # Where the egress tables begin depends on OVN's version.
    ingress = {"pipeline": "ingress", "table_id": min(max(rule.table - _FIRST_INGRESS_TABLE, 0), 32)}
    flows = [_select("Logical_Flow", columns, priority=rule.priority, **at) for at in (ingress, {"pipeline": "egress"})]
    try:
        ports, *candidates = _query(settings, switch, [binding, *flows])
    except DoorstepError:
        return Drop()
    flow = next((row for rows in candidates for row in rows if _is_source_of(row, rule)), None)
    if flow is None:
        return Drop()
    groups = _ids(ports[0]).get("neutron:security_group_ids", "") if ports else ""
    return Drop(_ids(flow).get("stage-name", ""), flow["match"], tuple(groups.split()))


def _is_source_of(row: Mapping[str, Any], rule: Rule) -> bool:
    return int(row["_uuid"][1][:8], 16) == rule.cookie


def _ids(row: Mapping[str, Any]) -> dict[str, str]:
    return dict(row["external_ids"][1])


def _select(table: str, columns: Sequence[str], **equal: object) -> database.Operation:
    return {"op": "select", "table": table, "columns": columns, "where": [[k, "==", v] for k, v in equal.items()]}


def _query(settings: Settings, switch: Switch, selects: Sequence[database.Operation]) -> list[list[Any]]:
    chassis_name, remotes = southbound.locate(settings.southbound, switch)
    database.use_resolver(resolve)
    answers: list[list[Any] | None] = []
    with contextlib.closing(southbound.connect(settings.southbound, remotes, chassis_name)) as connection:
        connection.block_until(lambda: connection.connected, _SECONDS)
        connection.submit(selects, answers.append)
        connection.block_until(lambda: bool(answers), _SECONDS)
    return [result["rows"] for result in answers[0]] if answers[0] else [[] for _ in selects]
