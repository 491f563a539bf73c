"""The L2 extension `doorstep` leaves in the local OVSDB what Doorstep's agent needs to know.

Neutron's agent catches no exception from an extension and waits for each call. So the calls here only
mark work as pending, and threads of the extension's own do it. The one wait is in `hold`.
"""

import functools
import logging
from typing import Any

from neutron.api.rpc.callbacks import resources
from neutron.plugins.ml2.drivers.agent import capabilities
from neutron_lib import constants
from neutron_lib.agent import l2_extension
from neutron_lib.callbacks import events, registry
from neutron_lib.plugins.ml2 import ovs_constants
from oslo_config import cfg

from doorstep.common.contracts import records
from doorstep.neutron import internals
from doorstep.neutron.l2 import state_report
from doorstep.neutron.l2.hold import Hold
from doorstep.neutron.l2.local_ovsdb import LocalOvsdb
from doorstep.neutron.l2.publisher import Publisher

LOG = logging.getLogger(__name__)

GROUP = "doorstep_extension"
OPTIONS = [
    cfg.FloatOpt(
        "ready_timeout",
        default=5.0,
        min=0,
        max=60,
        help="Seconds for which the report that new ports are up waits for Doorstep. 0 never waits.",
    ),
]
cfg.CONF.register_opts(OPTIONS, GROUP)


class DoorstepExtension(l2_extension.L2AgentExtension):
    _publisher: Publisher | None = None

    def consume_api(self, agent_api: Any) -> None:
        self._api = agent_api

    def initialize(self, connection: Any, driver_type: str) -> None:
        if driver_type != ovs_constants.EXTENSION_DRIVER_TYPE:
            LOG.error("The doorstep extension works only in the Open vSwitch agent, not in %s", driver_type)
            return
        if refusal := internals.refusal(internals.IN_AGENT):
            LOG.error("The doorstep extension is off: %s", refusal)
            return
        self._bridge = self._api.request_int_br()
        # Handles on one bridge share their reserved cookies, which the stale-flow clean-up spares.
        self._bridge.set_agent_uuid_stamp(records.STEERING_COOKIE)
        self._hold = Hold(cfg.CONF[GROUP].ready_timeout)
        # Filling the agent's cache calls back into the agent, so it has to be fully built first.
        capabilities.register(self._start, constants.AGENT_TYPE_OVS)

    def handle_port(self, context: Any, data: dict[str, Any]) -> None:
        """Do nothing, since the publisher saw the port on the switch, and sees its changes in the cache."""

    def delete_port(self, context: Any, data: dict[str, Any]) -> None:
        if self._publisher:
            self._hold.forget(data["port_id"])
            self._publisher.refresh()

    def handle_switch_restart(self) -> None:
        if self._publisher:
            self._publisher.refresh()

    def _start(self, _resource: str, _event: str, agent: Any, payload: Any = None) -> None:
        plugin_rpc = self._api.plugin_rpc
        try:
            local = LocalOvsdb(self._bridge)
            internals.add_to_state_reports(agent, functools.partial(state_report.with_record, local.host_record))
            publisher = Publisher(local, plugin_rpc.remote_resource_cache, self._hold)
            for resource in (resources.PORT, resources.NETWORK, resources.SUBNET):
                for event in (events.AFTER_UPDATE, events.AFTER_DELETE):
                    registry.subscribe(publisher.cache_changed, resource, event)
            publisher.start()
        except Exception:
            LOG.exception("The doorstep extension could not start; new ports will get no metadata")
            return
        self._publisher = publisher
        # Waiting in handle_port would cost one wait for each port, before its firewall is set up.
        # Here a whole batch waits once, and Doorstep has usually finished by then.
        internals.before_ports_are_up(plugin_rpc, functools.partial(self._wait_for, publisher))

    def _wait_for(self, publisher: Publisher, port_ids: Any) -> None:
        try:
            self._hold.wait(port_ids, publisher.refresh)
        except Exception:
            LOG.exception("Reporting ports as up without waiting for Doorstep")
