"""Keep metadata policies in Neutron's database. Every function runs inside its caller's transaction."""

from collections.abc import Collection
from typing import Any

from neutron.db.models_v2 import Network, Port
from neutron_lib.api import validators
from neutron_lib.plugins.ml2 import api as ml2_api

from doorstep.common.contracts import records
from doorstep.neutron.server.policy_api import ATTRIBUTE
from doorstep.neutron.server.tables import NetworkPolicyRow, PortPolicyRow


def of_networks(context: Any, network_ids: Collection[str] | None) -> dict[str, str]:
    """Return the records of these networks, or of all. Leave out those that have none."""
    return _records(context, NetworkPolicyRow.network_id, NetworkPolicyRow.record, network_ids)


def of_ports(context: Any, port_ids: Collection[str] | None) -> dict[str, str]:
    return _records(context, PortPolicyRow.port_id, PortPolicyRow.record, port_ids)


class Driver(ml2_api.ExtensionDriver):
    """ML2 calls this inside each transaction. Neutron 26's callbacks are not shown the request for a new port."""

    def initialize(self) -> None:
        pass

    def process_create_network(self, context: Any, data: dict[str, Any], result: dict[str, Any]) -> None:
        _store(context, Network, NetworkPolicyRow, data, result)

    def process_create_port(self, context: Any, data: dict[str, Any], result: dict[str, Any]) -> None:
        _store(context, Port, PortPolicyRow, data, result)

    def extend_network_dict(self, _session: Any, owner: Any, result: dict[str, Any]) -> None:
        row = owner.doorstep_policy
        result[ATTRIBUTE] = dict(records.decode_policy(row.record, [])) if row else {}

    process_update_network = process_create_network
    process_update_port = process_create_port
    extend_port_dict = extend_network_dict


def _records(context: Any, owner: Any, record: Any, owner_ids: Collection[str] | None) -> dict[str, str]:
    query = context.session.query(owner, record)
    return dict((query if owner_ids is None else query.filter(owner.in_(owner_ids))).all())


def _store(context: Any, model: Any, row_model: Any, data: dict[str, Any], result: dict[str, Any]) -> None:
    wanted: Any = data.get(ATTRIBUTE)
    if not validators.is_attr_set(wanted):
        return
    owner = context.session.get(model, result["id"])
    row, record = owner.doorstep_policy, records.encode_policy(tuple(wanted.items()))
    if wanted and row:
        row.record = record
    elif wanted:
        context.session.add(row_model(owner=owner, record=record))
    elif row:
        # Deleted before it is unlinked: that is how Neutron finds the owner whose revision to raise.
        context.session.delete(row)
    context.session.flush()
    context.session.expire(owner, ["doorstep_policy"])
    result[ATTRIBUTE] = wanted
