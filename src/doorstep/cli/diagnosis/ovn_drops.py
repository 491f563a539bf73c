"""Say why OVN dropped a packet. A flow's cookie is the start of the UUID of its logical flow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from doorstep.cli.diagnosis.switch_trace import Journey, Rule
from doorstep.common.config.settings import Settings
from doorstep.common.errors import DoorstepError
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb import database, southbound

_FIRST_INGRESS_TABLE = 8
_SECONDS = 10.0
# An ACL takes up to three stages: eval, sample and action.
_LAST_RULES = 3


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
    rules = [each for each in journey.rules if each.cookie][-_LAST_RULES:]
    queries = [_select("Port_Binding", ["external_ids"], logical_port=port_id)]
    queries += [query for rule in rules for query in _select_flows(rule)]
    try:
        with southbound.visit(settings.southbound, switch, _SECONDS) as (_, connection):
            ports, *candidates = (result["rows"] for result in connection.transact(queries, _SECONDS))
    except DoorstepError:
        return Drop()
    by_cookie = {int(row["_uuid"][1][:8], 16): row for rows in candidates for row in rows}
    if not rules or rules[-1].cookie not in by_cookie:
        return Drop()
    flow = _deciding_flow([by_cookie[rule.cookie] for rule in rules if rule.cookie in by_cookie])
    groups = _ids(ports[0]).get("neutron:security_group_ids", "") if ports else ""
    return Drop(_stage(flow), flow["match"], tuple(groups.split()))


def _select_flows(rule: Rule) -> list[database.Operation]:
    # Where the egress tables begin depends on OVN's version.
    ingress = {"pipeline": "ingress", "table_id": min(max(rule.table - _FIRST_INGRESS_TABLE, 0), 32)}
    columns = ["_uuid", "external_ids", "match"]
    return [_select("Logical_Flow", columns, priority=rule.priority, **at) for at in (ingress, {"pipeline": "egress"})]


def _deciding_flow(flows: Sequence[database.Row]) -> database.Row:
    """Return the flow that decided the drop, of the last few that the packet matched.

    Since OVN 23.06 an ACL's flow, in an "eval" stage, only sets a register. An "action" stage then drops the packet.
    """
    wanted = _stage(flows[-1]).replace("_action", "_eval")
    return next((flow for flow in reversed(flows) if _stage(flow) == wanted), flows[-1])


def _stage(flow: database.Row) -> str:
    return _ids(flow).get("stage-name", "")


def _ids(row: Mapping[str, Any]) -> dict[str, str]:
    return dict(row["external_ids"][1])


def _select(table: str, columns: Sequence[str], **equal: object) -> database.Operation:
    return {"op": "select", "table": table, "columns": columns, "where": [[k, "==", v] for k, v in equal.items()]}
