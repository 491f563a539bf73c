"""Says why OVN dropped a packet. A flow's cookie is the start of the UUID of its logical flow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from doorstep.cli.diagnosis.switch_trace import Journey, Rule
from doorstep.common.config.settings import Settings
from doorstep.common.errors import DoorstepError
from doorstep.common.model.switch import Switch
from doorstep.common.ovsdb import database, southbound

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
        with southbound.visit(settings.southbound, switch, _SECONDS) as (_, connection):
            ports, *candidates = (result["rows"] for result in connection.transact([binding, *flows], _SECONDS))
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
