"""Neutron imports every module here as an API extension."""
