"""One hypervisor of the real cloud, whose guests first the stock agent serves, and then Doorstep."""

import functools
import uuid
from dataclasses import dataclass

from lab.agent import Doorstep
from lab.guest import METADATA, Guest
from lab.host import Host
from lab.jobs import SWITCH_BUG
from lab.openstack.ovs_agent import plug
from lab.openstack.stock_agent import StockAgent
from lab.system import ip, run, sysctl, wait_until


class Network:
    """`subnets` maps each CIDR to the subnet's other fields."""

    def __init__(self, tenant, subnets, **fields):
        self.tenant = tenant
        network = tenant.create("network", **fields)
        self.id, self.mtu = network["id"], network["mtu"]
        self.subnets = [
            tenant.create("subnet", network_id=self.id, cidr=cidr, ip_version=6 if ":" in cidr else 4, **others)
            for cidr, others in subnets.items()
        ]
        [port] = tenant.list("port", network_id=self.id, device_owner="network:distributed")
        # By subnet, where DHCP routes 169.254.169.254.
        self._next_hops = {each["subnet_id"]: each["ip_address"] for each in port["fixed_ips"]}
        self.next_hop = self._next_hops.get(self.subnets[0]["id"])
        self.gateway = self.subnets[0]["gateway_ip"]

    def add_router(self, routes=()):
        router = self.tenant.create("router")
        for subnet in self.subnets:
            self.tenant.call("PUT", f"routers/{router['id']}/add_router_interface", {"subnet_id": subnet["id"]})
        if routes:
            self.tenant.update("router", router["id"], routes=list(routes))

    def cidrs(self, port):
        lengths = {each["id"]: each["cidr"].partition("/")[2] for each in self.subnets}
        return [f"{each['ip_address']}/{lengths[each['subnet_id']]}" for each in port["fixed_ips"]]

    def next_hop_for(self, port):
        hops = (self._next_hops.get(each["subnet_id"]) for each in port["fixed_ips"] if "." in each["ip_address"])
        return next(hops, None)


@dataclass
class Nic:
    instance_id: str
    port: dict
    guest: Guest

    def address(self, family=4):
        addresses = (each["ip_address"] for each in self.port["fixed_ips"])
        return next(each for each in addresses if (":" in each) == (family == 6))


class Site:
    def __init__(self, cloud):
        self.cloud, self.ovn, self.admin = cloud, cloud.neutron.ovn, cloud.neutron.admin
        self.tenant = cloud.neutron.client()
        self.host = Host(cloud.lab, self.ovn)
        # The stock agent serves IPv6 only if its host has it on.
        sysctl(self.host.namespace, ipv6__conf__default__disable_ipv6=0)
        self.nics, self.stock, self.doorstep = [], None, None

    @functools.cached_property
    def usual(self):
        """Two IPv4 subnets and one of IPv6, behind a router that has a route to the metadata port."""
        slaac = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
        # The rest of the subnet is for the addresses that rows choose.
        pool = {"allocation_pools": [{"start": "10.0.0.2", "end": "10.0.0.254"}]}
        network = Network(self.tenant, {"10.0.0.0/22": pool, "10.0.8.0/24": {}, "fd00:1::/64": slaac})
        network.add_router([{"destination": f"{METADATA[4]}/32", "nexthop": network.next_hop}])
        return network

    @functools.cached_property
    def isolated(self):
        """It has no router, a small MTU, and a second subnet without DHCP."""
        return Network(self.tenant, {"10.1.0.0/24": {}, "10.1.8.0/24": {"enable_dhcp": False}}, mtu=1280)

    @functools.cached_property
    def transparent(self):
        """OVN answers no ARP request here."""
        return Network(self.tenant, {"10.0.0.0/24": {}}, vlan_transparent=True)

    @functools.cached_property
    def ipv6_only(self):
        stateful = {"ipv6_ra_mode": "dhcpv6-stateful", "ipv6_address_mode": "dhcpv6-stateful"}
        network = Network(self.tenant, {"fd00:2::/64": stateful})
        network.add_router()
        return network

    @functools.cached_property
    def stateless_group(self):
        group_id = self.tenant.create("security_group", stateful=False)["id"]
        replies = {"direction": "ingress", "remote_ip_prefix": f"{METADATA[4]}/32"}
        self.tenant.create("security_group_rule", security_group_id=group_id, **replies)
        return group_id

    def boot(self, network=None, beside=None, on_link=False, user_data=None, vouched=True, **fields):
        """A new VM with a port that has these fields, or with `beside` a second NIC of that one's VM."""
        network = network or self.usual
        project_id = fields.setdefault("project_id", self.tenant.project_id)
        fields.setdefault("fixed_ips", [{"subnet_id": network.subnets[0]["id"]}])
        instance_id = beside.instance_id if beside else str(uuid.uuid4())
        if not beside:
            self.cloud.nova.add_instance(instance_id, project_id, user_data=user_data)
        # One call does what the tenant's and Nova's would.
        binding = {"binding:host_id": self.host.name, "device_owner": "compute:nova", "device_id": instance_id}
        port = self.admin.create("port", network_id=network.id, **binding, **fields)
        via = None if on_link else network.next_hop_for(port)
        guest = Guest(self.host, port["mac_address"], network.cidrs(port), via, network.mtu, beside and beside.guest)
        plug(guest, port)
        if not vouched:
            self.host.vsctl("remove", "Interface", guest.tap, "external_ids", "vm-uuid")
        self.nics.append(Nic(instance_id, port, guest))
        return self.nics[-1]

    def allow(self, nic, *pairs):
        """Each pair is an address, or an address and a MAC."""
        listed = [dict(zip(("ip_address", "mac_address"), pair.split(), strict=False)) for pair in pairs]
        self.tenant.update("port", nic.port["id"], allowed_address_pairs=listed)

    def start_stock_agent(self):
        """Returns once it has a proxy on each network."""
        self.stock = StockAgent(self.host, self.cloud.nova, self.ovn, workers=2)
        for network_id in {nic.port["network_id"] for nic in self.nics}:
            namespace = f"ovnmeta-{network_id}"

            def listens(namespace=namespace):
                return namespace in self.stock.namespaces() and run("ss", "-Hltn", namespace=namespace).stdout

            self.stock.daemon.wait_until(listens, f"a proxy in {namespace}", 240)
            # The userspace datapath does not fill in offloaded checksums.
            run("ethtool", "-K", f"tap{network_id[:10]}1", "tx", "off", namespace=namespace)
        self.ovn.nbctl("--wait=hv", "sync")

    def swap_agents(self):
        """Guests, routers and the switch forget what they learned, so Doorstep gains nothing from the stock agent."""
        self.stock.stop()
        self.host.vswitchd.stop()
        taps = [name for name in self.host.vsctl("list-ports", "br-int").split() if name.startswith("tap")]
        self.host.vsctl("--no-wait", *(word for name in taps for word in ("--", "del-port", name)))
        self._start_switch()
        self.ovn.sbctl("--all", "destroy", "MAC_Binding")
        self.doorstep = Doorstep(self.host, self.cloud.nova, self.ovn)

        def is_settled():
            ports = self.doorstep.report()["ports"]
            return len(ports) >= len(self.nics) and not any("waiting" in port.get("reason", "") for port in ports)

        wait_until(is_settled, "Doorstep to know every port", 120, interval=0.2)
        self.ovn.nbctl("--wait=hv", "sync")
        for nic in self.nics:
            ip("neighbour flush all", namespace=nic.guest.namespace)

    def revive_switch(self):
        """Start the switch again if its own bug has ended it, and say whether it had."""
        if self.host.vswitchd.running:
            return False
        last_words = self.host.vswitchd.output()[-500:]
        assert SWITCH_BUG in last_words, last_words
        self._start_switch()
        return True

    def _start_switch(self):
        self.host.vswitchd.start()
        self.ovn.nbctl("--wait=hv", "sync")

    def close(self):
        """The other tests share the cloud, and this host would only slow them."""
        if self.stock:
            self.stock.stop()
        self.host.controller.stop()
        self.host.vswitchd.stop()
        self.cloud.lab.remove_namespace(self.host.namespace)
        self.ovn.sbctl("chassis-del", self.host.chassis)
