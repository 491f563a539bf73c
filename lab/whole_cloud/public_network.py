"""The cable between the hosts' switches. It carries their tunnels, and Neutron's one provider network."""

import itertools

from lab.system import ip, run

PHYSICAL_NETWORK, BRIDGE = "public", "br-ex"
MAPPING = f"{PHYSICAL_NETWORK}:{BRIDGE}"


class PublicNetwork:
    """The lab's own namespace is its gateway, so that `ssh` reaches guests. No route leads further."""

    def __init__(self, lab):
        self._prefix, self._members = f"198.19.{lab.number}.", itertools.count(2)
        self._switch = lab.unique("public")
        ip(
            f"link add {self._switch} type bridge",
            f"address add {self._prefix}1/24 dev {self._switch}",
            f"link set {self._switch} up",
        )
        lab.on_close(lambda: ip(f"link delete {self._switch}"))

    def join(self, host):
        """Return the host's address for tunnels. The userspace datapath needs it on a bridge."""
        end, address = f"p-{host.name}", self._prefix + str(next(self._members))
        ip(
            f"link add {end} type veth peer name public netns {host.namespace}",
            f"link set {end} master {self._switch} up",
        )
        # The userspace datapath does not fill in offloaded checksums.
        run("ethtool", "-K", end, "tx", "off")
        host.add_bridge(BRIDGE)
        host.vsctl("add-port", BRIDGE, "public")
        lines = "link set public arp off up", f"address add {address}/24 dev {BRIDGE}", f"link set {BRIDGE} up"
        ip(*lines, namespace=host.namespace)
        return address

    def publish(self, admin, **fields):
        """Make it a network in Neutron."""
        provider = {"provider:network_type": "flat", "provider:physical_network": PHYSICAL_NETWORK}
        network = admin.create("network", name="public", **provider, **fields)
        pool = {"start": f"{self._prefix}100", "end": f"{self._prefix}250"}
        subnet = {"cidr": f"{self._prefix}0/24", "ip_version": 4, "allocation_pools": [pool]}
        admin.create("subnet", network_id=network["id"], enable_dhcp=network["shared"], **subnet)
        return network
