"""Add /v2.0/external-service-channels, and the network attribute, to Neutron's API."""

from typing import Any

from neutron.api.v2 import resource_helper
from neutron_lib.api import extensions

from doorstep.neutron.server import api


# Neutron derives the class's name from the file's.
class External_service_channels(extensions.APIExtensionDescriptor):
    api_definition = api

    @classmethod
    def get_resources(cls) -> Any:
        return resource_helper.build_resource_info(
            {api.COLLECTION_NAME: api.RESOURCE_NAME},
            {api.COLLECTION_NAME: api.RESOURCE_ATTRIBUTE_MAP[api.COLLECTION_NAME]},
            api.ALIAS,
            translate_name=True,
        )
