"""Hand a host's guests back to the stock agent.

That agent starts first. Doorstep gives each network up once the stock agent answers on it, so guests
do not wait for its whole start.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait

from doorstep.cli.cutover.holdback import Holdback
from doorstep.cli.cutover.orders import Orders
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.report import Report
from doorstep.common.errors import HostError, InputError
from doorstep.common.model.switch import Switch
from doorstep.health import agent_report
from doorstep.hypervisor import stock_agent
from doorstep.hypervisor.ovsdb.local import LocalDatabase
from doorstep.hypervisor.state import StateDirectory

_STILL_SERVING = "Doorstep still serves what the stock agent does not"
_STEP_SECONDS = 0.02


def hand_back(settings: Settings, orders: Orders) -> None:
    """Return once the stock agent serves, and Doorstep can be removed."""
    local = LocalDatabase(settings.ovsdb)
    is_ovn = (settings.driver or local.connect().default_driver) == "ovn"
    if is_ovn and not (orders.start or stock_agent.find()):
        raise InputError("the stock agent is not running; give --start a command that starts it")
    if is_ovn:
        directory = StateDirectory(settings.state_path)
        deadline = _start_stock_agent(local, agent_report.live(directory), orders)
        _wait_for_stock_agent(local, directory, deadline)
        orders.say("the stock agent has attached to every network")
    elif orders.start:
        orders.run(orders.start, _STILL_SERVING)
    if orders.stop:
        orders.run(orders.stop, "run `doorstep cleanup` once Doorstep's services are disabled")


def _start_stock_agent(local: LocalDatabase, report: Report | None, orders: Orders) -> float:
    """Return the end of the time that it has to attach. Only a running agent, with a report, can hold a port back."""
    planned = report.planned if report else ()
    holdback = Holdback(local, {port.network_id: port.metadata_port.name for port in planned if port.metadata_port})
    with ThreadPoolExecutor(1) as beside:
        starting = beside.submit(lambda: orders.run(orders.start, _STILL_SERVING) if orders.start else None)
        try:
            while not wait([starting], _STEP_SECONDS).done:
                holdback.step()
            starting.result()
            deadline = time.monotonic() + orders.seconds
            while report and time.monotonic() < deadline:
                holdback.step()
                if not (holdback.is_holding or _unattached(report, local.connect())):
                    break
                time.sleep(_STEP_SECONDS)
        finally:
            holdback.release()
    return deadline


def _wait_for_stock_agent(local: LocalDatabase, directory: StateDirectory, deadline: float) -> None:
    """This is apart from the holdback's loop, since reading the report and all processes would slow its steps."""
    while True:
        waiting = _unattached(agent_report.live(directory) or agent_report.saved(directory), local.connect())
        if not waiting and stock_agent.find():
            return
        if time.monotonic() >= deadline:
            what = f"has not attached to networks {', '.join(waiting)}" if waiting else "is not running"
            raise HostError(f"the stock agent {what}; {_STILL_SERVING}, until `doorstep cleanup`")
        time.sleep(0.2)


def _unattached(report: Report, switch: Switch) -> list[str]:
    """Return the networks on which a running guest still depends on Doorstep."""
    attached = {each.iface_id for each in switch.interfaces.values() if each.is_open}
    return sorted(
        {
            port.network_id
            for port in report.planned
            if port.metadata_port and port.metadata_port.name not in attached and not port.parent_port_id
            if port.interface is None or port.port_id in attached
        }
    )
