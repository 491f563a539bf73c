"""Real Nova and Neutron for the lab. `python -m lab.openstack.install` fetches them."""
