"""Neutron lists a host's metadata agent by these keys of its Chassis_Private row."""

ID_KEY = "neutron:ovn-metadata-id"
HEARTBEAT_KEY = "neutron:ovn-metadata-sb-cfg"
BRIDGE_KEY = "neutron:ovn-bridge"
# These are neutron-ovn-agent's. Neutron looks at them first, and would go on showing that agent as dead.
OVN_AGENT_KEYS = ("neutron:ovn-neutron-agent-id", "neutron:ovn-neutron-agent-sb-cfg")
KEYS = (ID_KEY, HEARTBEAT_KEY, BRIDGE_KEY, *OVN_AGENT_KEYS)
# Neutron takes a heartbeat that is 2 behind nb_cfg for a dead agent's, and nb_cfg is never below 0.
DEAD = "-2"
