"""This package is the service plugin that runs inside Neutron's server."""
