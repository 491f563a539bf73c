"""Add the attribute `metadata_policy` to Neutron's networks and ports."""

from neutron_lib.api import extensions

from doorstep.neutron.server import policy_api


# Neutron derives the class's name from the file's.
class Doorstep_metadata_policy(extensions.APIExtensionDescriptor):
    api_definition = policy_api
