"""The L2 extension `doorstep`, for neutron-openvswitch-agent."""
