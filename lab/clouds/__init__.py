"""Quick stand-ins for Neutron: they write what it would, so that one test runs on either driver."""

from lab.clouds.ovn import OvnCloud
from lab.clouds.ovs import OvsCloud

CLOUDS = {"ovn": OvnCloud, "ovs": OvsCloud}
