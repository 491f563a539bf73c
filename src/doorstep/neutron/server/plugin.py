"""The service plugin `doorstep` turns each API request into a transaction, and then has the change delivered."""

from collections.abc import Iterable
from typing import Any, Protocol

from neutron.api import extensions as neutron_extensions
from neutron.db.models_v2 import Network
from neutron_lib.api import validators
from neutron_lib.callbacks import events, registry, resources
from neutron_lib.db import api as db_api
from neutron_lib.db import model_query, resource_extend
from neutron_lib.db import utils as db_utils
from neutron_lib.plugins import directory
from neutron_lib.services import base

from doorstep.neutron import internals
from doorstep.neutron.server import api, channel_store, extensions, openings, ovn_new_ports, policy_api, policy_store
from doorstep.neutron.server.bus_delivery import BusDelivery
from doorstep.neutron.server.ovn_delivery import OvnDelivery


class Delivery(Protocol):
    """A delivery is told of changes after their commit. It returns at once, and never fails the request."""

    def process_started(self, worker: object) -> None: ...

    def channels_changed(self) -> None: ...

    def networks_changed(self, network_ids: Iterable[str]) -> None: ...

    def port_changed(self, port_id: str, network_id: str) -> None: ...


@registry.has_registry_receivers
@resource_extend.has_resource_extenders
class ChannelsPlugin(base.ServicePluginBase):
    supported_extension_aliases = (api.ALIAS, api.FLEET_ALIAS, policy_api.ALIAS)

    # Neutron reads these under their mangled names.
    __native_pagination_support = True
    __native_sorting_support = True
    __filter_validation_support = True

    def __init__(self) -> None:
        if refusal := internals.refusal(internals.IN_SERVER):
            # Neutron would bury any other exception under tracebacks, and stop all the same.
            raise SystemExit(f"The doorstep service plugin cannot load: {refusal}")
        super().__init__()
        neutron_extensions.append_api_extensions_path(list(extensions.__path__))
        model_query.register_hook(Network, api.ALIAS, None, None, result_filters=openings.filter_networks)
        ml2 = directory.get_plugin()
        internals.add_extension_driver(ml2, "doorstep", policy_store.Driver())
        drivers = ml2.mechanism_manager.mech_drivers
        self._ovn = OvnDelivery(drivers["ovn"].obj) if "ovn" in drivers else None
        self._bus = BusDelivery() if "openvswitch" in drivers else None
        self._deliveries: list[Delivery] = [each for each in (self._ovn, self._bus) if each]
        if self._ovn:
            internals.add_to_ovn_ports(ovn_new_ports.policy_ids)

    @classmethod
    def get_plugin_type(cls) -> str:
        return api.ALIAS

    def get_plugin_description(self) -> str:
        return api.DESCRIPTION

    def start_rpc_listeners(self) -> list[Any]:
        return self._bus.listen() if self._bus else []

    @db_api.retry_if_session_inactive()
    def create_external_service_channel(self, context: Any, external_service_channel: Any) -> Any:
        with db_api.CONTEXT_WRITER.using(context):
            row, opened_on = channel_store.create(context, external_service_channel[api.RESOURCE_NAME])
            created = channel_store.describe(row)
        self._announce_channels()
        self._announce_networks(opened_on)
        return created

    @db_api.retry_if_session_inactive()
    def update_external_service_channel(self, context: Any, id: str, external_service_channel: Any) -> Any:
        with db_api.CONTEXT_WRITER.using(context):
            row = channel_store.find(context, id, lock=True)
            changed_on = channel_store.update(context, row, external_service_channel[api.RESOURCE_NAME])
            updated = channel_store.describe(row)
        self._announce_channels()
        self._announce_networks(changed_on)
        return updated

    @db_api.retry_if_session_inactive()
    def delete_external_service_channel(self, context: Any, id: str) -> None:
        with db_api.CONTEXT_WRITER.using(context):
            channel_store.delete(context, channel_store.find(context, id, lock=True))
        self._announce_channels()

    @db_api.retry_if_session_inactive()
    def get_external_service_channel(self, context: Any, id: str, fields: Any = None) -> Any:
        with db_api.CONTEXT_READER.using(context):
            return db_utils.resource_fields(channel_store.describe(channel_store.find(context, id)), fields)

    @db_api.retry_if_session_inactive()
    def get_external_service_channels(
        self,
        context: Any,
        filters: Any = None,
        fields: Any = None,
        sorts: Any = None,
        limit: int | None = None,
        marker: str | None = None,
        page_reverse: bool = False,
    ) -> list[Any]:
        with db_api.CONTEXT_READER.using(context):
            rows = channel_store.search(context, filters or {}, sorts, limit, marker, page_reverse)
            return [db_utils.resource_fields(channel_store.describe(row), fields) for row in rows]

    @staticmethod
    @resource_extend.extends(["networks"])
    def _show_on_network(shown: dict[str, Any], network: Network) -> None:
        shown[api.NETWORK_ATTRIBUTE] = openings.of_network(network)

    @registry.receives(resources.NETWORK, [events.PRECOMMIT_CREATE])
    def _open_on_new_network(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        network = payload.context.session.get(Network, payload.resource_id)
        wanted = payload.request_body.get(api.NETWORK_ATTRIBUTE)
        if validators.is_attr_set(wanted):
            openings.replace(payload.context, network, wanted)
        else:
            openings.open_defaults(payload.context, network)

    @registry.receives(resources.NETWORK, [events.PRECOMMIT_UPDATE])
    def _change_on_network(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        wanted = payload.request_body.get(api.NETWORK_ATTRIBUTE)
        if validators.is_attr_set(wanted):
            network = payload.context.session.get(Network, payload.resource_id)
            openings.replace(payload.context, network, wanted)
            # ML2 built its answer before this callback.
            resource_extend.apply_funcs("networks", payload.desired_state, network)

    @registry.receives(resources.NETWORK, [events.AFTER_UPDATE])
    def _network_updated(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        before, after = payload.states[0], payload.latest_state
        if any(before.get(key) != after.get(key) for key in (api.NETWORK_ATTRIBUTE, policy_api.ATTRIBUTE)):
            self._announce_networks({payload.resource_id})

    @registry.receives(resources.PORT, [events.AFTER_UPDATE])
    def _port_updated(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        before, after = payload.states[0] or {}, payload.latest_state
        if (before.get(policy_api.ATTRIBUTE) or {}) != (after.get(policy_api.ATTRIBUTE) or {}):
            for delivery in self._deliveries:
                delivery.port_changed(after["id"], after["network_id"])

    @registry.receives(resources.TRUNK, [events.AFTER_CREATE, events.AFTER_DELETE])
    def _trunk_changed(self, _resource: str, _event: str, _trigger: Any, payload: Any) -> None:
        if self._ovn:
            self._ovn.trunk_changed(payload.latest_state.port_id)

    @registry.receives(resources.PROCESS, [events.AFTER_INIT])
    def _process_started(self, _resource: str, _event: str, trigger: Any, payload: Any = None) -> None:
        # Depending on the release, the trigger is the worker or its `start` method.
        worker = getattr(trigger, "__self__", trigger)
        for delivery in self._deliveries:
            delivery.process_started(worker)

    def _announce_channels(self) -> None:
        for delivery in self._deliveries:
            delivery.channels_changed()

    def _announce_networks(self, network_ids: set[str]) -> None:
        if network_ids:
            for delivery in self._deliveries:
                delivery.networks_changed(network_ids)
