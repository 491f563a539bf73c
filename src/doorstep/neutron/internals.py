"""Only this module touches the parts of Neutron and oslo.messaging that are not meant for others.

Any release may change them, so each is checked when Doorstep loads, and the one that is missing is named.
"""

import functools
import pkgutil
from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

_OLDEST = 26
_OVN_CLIENT = "neutron.plugins.ml2.drivers.ovn.mech_driver.ovsdb.ovn_client:OVNClient"
IN_SERVER = (
    f"{_OVN_CLIENT}.get_external_ids_from_port",
    "neutron.plugins.ml2.managers:ExtensionManager._call_on_ext_drivers",
)
IN_AGENT = "neutron.agent.rpc:PluginApi.update_device_list", "neutron.agent.rpc:PluginReportStateAPI.report_state"


def refusal(needed: tuple[str, ...]) -> str | None:
    """Return why Doorstep cannot run in the installed Neutron, or None if it can."""
    version = metadata.version("neutron")
    # A build from a checkout without tags calls itself 0.x, whatever its age.
    if 0 < int(version.partition(".")[0]) < _OLDEST:
        return f"it needs Neutron {_OLDEST} (OpenStack 2025.1) or later, and this is Neutron {version}"
    for name in needed:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"it needs {name}, which Neutron {version} does not have"
    return None


def add_extension_driver(ml2: Any, name: str, driver: object) -> None:
    """The operator then need not name it in `extension_drivers` too."""
    ml2.extension_manager.ordered_ext_drivers.append(SimpleNamespace(name=name, obj=driver))


def add_to_ovn_ports(more_ids: Callable[[dict[str, Any]], dict[str, str]]) -> None:
    """Neutron has no hook for the external_ids of a port's Northbound row."""
    client = pkgutil.resolve_name(_OVN_CLIENT)
    original = client.get_external_ids_from_port

    @functools.wraps(original)
    def extended(self: Any, *arguments: Any) -> Any:
        details, external_ids = original(self, *arguments)
        # Later releases pass a context before the port.
        return details, external_ids | more_ids(arguments[-1])

    client.get_external_ids_from_port = extended


def before_ports_are_up(plugin_rpc: Any, wait: Callable[[Any], None]) -> None:
    """Call `wait` with each batch of ports that the OVS agent is about to report as up."""
    report = plugin_rpc.update_device_list

    @functools.wraps(report)
    def wait_then_report(context: Any, devices_up: Any, *rest: Any, **named: Any) -> Any:
        wait(devices_up)
        return report(context, devices_up, *rest, **named)

    plugin_rpc.update_device_list = wait_then_report


def add_to_state_reports(agent: Any, extend: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Pass the configurations in each of the OVS agent's reports through `extend`."""
    report = agent.state_rpc.report_state

    @functools.wraps(report)
    def extend_then_report(context: Any, state: dict[str, Any], *rest: Any, **named: Any) -> Any:
        return report(context, {**state, "configurations": extend(state["configurations"])}, *rest, **named)

    agent.state_rpc.report_state = extend_then_report


def bus_channel(server: Any) -> object:
    """Return something that changes at each reconnection. Raise AttributeError with any bus but RabbitMQ's."""
    return server.listener._poll_style_listener.conn.connection.channel
