"""This package is the extension that runs inside neutron-openvswitch-agent."""
