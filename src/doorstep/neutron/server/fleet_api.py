"""Serve the fleet view.

Neutron's usual controller checks the policy for each item of a list. These check it once for a request.
"""

from typing import Any

import webob.exc
from neutron import policy
from neutron_lib.db import api as db_api

from doorstep.neutron.server import channel_store, fleet, openings, refusals, sightings
from doorstep.neutron.server.api import CHANNEL_STATE, HOST
from doorstep.neutron.server.tables import ChannelRow


class _Controller:
    def __init__(self, ovn_driver: Any) -> None:
        self._ovn_driver = ovn_driver

    def _refuse(self, request: Any, **_: Any) -> Any:
        raise webob.exc.HTTPMethodNotAllowed("This resource does not take that request.")

    # Neutron routes each of these to a controller, and answers 500 for one that is missing.
    index = create = update = delete = new = edit = _refuse

    @db_api.retry_db_errors
    def _look(self, context: Any, resource: str) -> tuple[list[fleet.Sighting], fleet.Wanted]:
        policy.enforce(context, f"get_{resource}", {})
        with db_api.CONTEXT_READER.using(context):
            has_channels = context.session.query(ChannelRow.id).first() is not None
            wanted = fleet.Wanted.of(channel_store.published(context), has_channels, openings.by_network(context, None))
            found = sightings.on_ovs(context)
        found += sightings.on_ovn(self._ovn_driver) if self._ovn_driver else ()
        # A host that has moved from one driver to the other is seen twice, and its live record comes first.
        return sorted(found, key=lambda each: (each.host, not each.is_running)), wanted


class Hosts(_Controller):
    def index(self, request: Any, **_: Any) -> dict[str, Any]:
        found, wanted = self._look(request.context, HOST)
        return {f"{HOST}s": [fleet.describe_host(each, wanted) for each in found]}

    def show(self, request: Any, id: str) -> dict[str, Any]:
        found, wanted = self._look(request.context, HOST)
        for each in found:
            if each.host == id:
                return {HOST: fleet.describe_host(each, wanted)}
        raise refusals.HostNotFound(host=id)


class ChannelStates(_Controller):
    def show(self, request: Any, id: str) -> dict[str, Any]:
        found, wanted = self._look(request.context, CHANNEL_STATE)
        with db_api.CONTEXT_READER.using(request.context):
            channel_id = channel_store.find(request.context, id).id
        return {CHANNEL_STATE: fleet.describe_channel(channel_id, found, wanted)}
