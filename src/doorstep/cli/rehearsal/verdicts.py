"""Decide which ports would lose their metadata. No I/O."""

from collections.abc import Mapping

from doorstep.agent.snapshot import Port, Skipped
from doorstep.common.contracts.rehearsal import RehearsedPort
from doorstep.common.contracts.troubles import Code
from doorstep.common.model import text
from doorstep.common.model.switch import Switch
from doorstep.health import nova
from doorstep.health.nova import Instance


def of_skipped(port: Skipped, switch: Switch) -> RehearsedPort:
    """The stock agent has nothing for a port without a running instance, or on a network without a metadata port."""
    interface = switch.interfaces.get(port.interface or "")
    is_running = interface.is_open if interface else port.interface is None
    is_elsewhere = port.waiting and port.fault is None
    has_instance = text.is_uuid(port.instance_id or "")
    lost = is_running and has_instance and not is_elsewhere and port.fault != Code.METADATA_PORT_MISSING
    return RehearsedPort(
        port_id=port.port_id, instance_id=port.instance_id, served=False, lost=lost, reason=port.reason
    )


def of_served(port: Port, statuses: Mapping[Instance, int | None], nova_knows_any: bool) -> RehearsedPort:
    """`statuses` holds Nova's answer for each instance that it was asked for."""
    instance = Instance(port.instance_id or "", port.project_id)
    status, reason, lost = statuses.get(instance), None, False
    if status == 404:
        # Only a Nova that knows other local instances is surely the one that the stock agent asks.
        reason, lost = f"Nova has no such instance in project {port.project_id}", not nova_knows_any
    elif instance in statuses and (trouble := nova.trouble_of(status)):
        reason, lost = trouble.message, True
    return RehearsedPort(
        port_id=port.port_id, instance_id=port.instance_id, served=True, nova_status=status, lost=lost, reason=reason
    )
