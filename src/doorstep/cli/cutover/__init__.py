"""Move a host from Neutron's metadata agent to Doorstep, and back."""
