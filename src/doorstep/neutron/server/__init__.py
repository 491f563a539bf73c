"""The service plugin: channels as a Neutron API, delivered to the hypervisors."""
