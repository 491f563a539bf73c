"""Plan this host's ports once, with the agent's own sources and planner."""

import time
from collections.abc import Sequence

import ovs.poller
from msgspec import Struct

from doorstep.agent.plan.ports import plan_ports
from doorstep.agent.plan.slots import SlotPool
from doorstep.agent.plan.unserved import unserved_guests
from doorstep.agent.snapshot import Port, Services, Skipped, Snapshot
from doorstep.agent.sources.ovn.source import OvnSource
from doorstep.agent.sources.ovs import OvsSource
from doorstep.common.config.settings import Settings
from doorstep.common.errors import HostError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.channels import Credentials
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb import internals, southbound
from doorstep.hypervisor.ovsdb.local import LocalDatabase

_SOUTHBOUND_SECONDS = 30.0


class DryPlan(Struct, frozen=True):
    driver: str
    switch: Switch
    served: Sequence[Port]
    skipped: Sequence[Skipped]


def dry_plan(settings: Settings) -> DryPlan:
    switch = LocalDatabase(settings.ovsdb).connect()
    driver = settings.driver or switch.default_driver
    snapshot = _from_southbound(settings, switch) if driver == "ovn" else OvsSource().snapshot(switch)
    planned = plan_ports(snapshot, switch, Services(settings, (), Credentials(), ()), SlotPool({}), PortCache())
    skipped = {**unserved_guests(planned.ports, planned.skipped, switch, driver), **planned.skipped}
    return DryPlan(driver, switch, [each.port for each in planned.ports.values()], list(skipped.values()))


def _from_southbound(settings: Settings, switch: Switch) -> Snapshot:
    chassis_name, remotes = southbound.locate(settings.southbound, switch)
    internals.use_resolver(southbound.resolve)
    source = OvnSource(settings.southbound, remotes, chassis_name)
    deadline = time.monotonic() + _SOUTHBOUND_SECONDS
    while (snapshot := source.snapshot(switch)) is None:
        if time.monotonic() > deadline:
            raise HostError(f"the Southbound database at {','.join(remotes)} does not answer")
        poller = ovs.poller.Poller()
        source.wait(poller)
        poller.timer_wait(100)
        poller.block()
    return snapshot
