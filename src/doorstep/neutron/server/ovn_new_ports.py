"""Have Neutron write a port's metadata policy in the same transaction as its Northbound row.

No host can then see the port without its policy. `ovn_delivery` makes every later change.
"""

from typing import Any

from neutron.common.ovn import utils
from neutron_lib import context as neutron_context
from neutron_lib.db import api as db_api

from doorstep.common.contracts import records
from doorstep.neutron.server import policy_store
from doorstep.neutron.server.policy_api import ATTRIBUTE


def policy_ids(port: dict[str, Any]) -> dict[str, str]:
    return {records.POLICY_KEY: record} if (record := _record_of(port)) else {}


def _record_of(port: dict[str, Any]) -> str | None:
    if utils.is_ovn_metadata_port(port):
        record: str | None = _of_network(port["network_id"])
        return record
    return records.encode_policy(tuple(port[ATTRIBUTE].items())) if port.get(ATTRIBUTE) else None


@db_api.retry_db_errors
def _of_network(network_id: str) -> str | None:
    context = neutron_context.get_admin_context()
    # A reader could be sent to a replica that has not seen the network yet.
    with db_api.CONTEXT_WRITER.using(context):
        return policy_store.of_networks(context, [network_id]).get(network_id)
