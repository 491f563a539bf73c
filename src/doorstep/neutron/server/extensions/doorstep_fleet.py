"""Add /v2.0/doorstep-hosts and /v2.0/doorstep-channel-states to Neutron's API."""

from typing import Any

from neutron.api import extensions as neutron_extensions
from neutron.api.v2 import resource
from neutron_lib.api import extensions, faults
from neutron_lib.plugins import directory

from doorstep.neutron.server import api, fleet_api


# Neutron derives the class's name from the file's.
class Doorstep_fleet(extensions.ExtensionDescriptor):
    def get_name(self) -> str:
        return "Doorstep fleet"

    def get_alias(self) -> str:
        return api.FLEET_ALIAS

    def get_description(self) -> str:
        return "The health of Doorstep on each host, and where each channel is in force"

    def get_updated(self) -> str:
        return "2026-12-25T00:00:00-00:00"

    def get_resources(self) -> list[Any]:
        ovn = directory.get_plugin().mechanism_manager.mech_drivers.get("ovn")
        kinds = {api.HOSTS: fleet_api.Hosts, api.CHANNEL_STATES: fleet_api.ChannelStates}
        return [
            neutron_extensions.ResourceExtension(path, resource.Resource(kind(ovn and ovn.obj), faults.FAULT_MAP))
            for path, kind in kinds.items()
        ]
