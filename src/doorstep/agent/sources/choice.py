"""Choose the driver, and the Southbound database, by the options and the local switch."""

from msgspec import Struct

from doorstep.agent.sources import Source
from doorstep.agent.sources.ovn.source import OvnSource
from doorstep.agent.sources.ovs import OvsSource
from doorstep.common.config.settings import Settings
from doorstep.common.contracts.devices import OUTER_VETH
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb import southbound


class Choice(Struct, frozen=True):
    driver: str
    chassis_name: str = ""
    remotes: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f", chassis {self.chassis_name}, Southbound database {','.join(self.remotes)}" if self.remotes else ""
        return f"driver {self.driver}{where}"

    def open(self, settings: Settings) -> Source:
        if self.driver == "ovs":
            return OvsSource()
        return OvnSource(settings.southbound, self.remotes, self.chassis_name)


def choose(settings: Settings, switch: Switch) -> Choice:
    """Raise InputError on an OVN host that is not configured at the moment."""
    # An ovn-remote that is missing for a while does not make an OVN host another kind.
    has_served_ovn = any(name.startswith(OUTER_VETH) for name in switch.own_interfaces)
    stays_ovn = has_served_ovn and not any(each.facts for each in switch.interfaces.values())
    if (settings.driver or ("ovn" if stays_ovn else switch.default_driver)) == "ovs":
        return Choice("ovs")
    chassis_name, remotes = southbound.locate(settings.southbound, switch)
    return Choice("ovn", chassis_name, tuple(sorted(remotes)))
