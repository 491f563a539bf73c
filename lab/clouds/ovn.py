"""Writes the Northbound rows that Neutron's ML2/OVN driver would."""

import json

from doorstep.common.contracts import records
from lab.clouds.base import Cloud
from lab.host import Host
from lab.ovn import OvnCentral


def _setting(column, values):
    return [f"{column}:{json.dumps(key)}={json.dumps(value)}" for key, value in values.items()]


def _policy(owner):
    return {records.POLICY_KEY: records.encode_policy(tuple(owner.policy.items()))} if owner.policy else {}


class OvnCloud(Cloud):
    driver = "ovn"

    def __init__(self, lab):
        self.lab = lab
        self.ovn = OvnCentral(lab)
        self.host = self.add_host()

    def add_host(self):
        return Host(self.lab, self.ovn)

    def save_network(self, network):
        self.ovn.nbctl(*self.network_words(network))

    def network_words(self, network):
        switch, name, cidrs = f"neutron-{network.id}", network.metadata_port_id, network.addresses(2)
        ids = {
            "neutron:device_owner": "network:distributed",
            "neutron:device_id": f"ovnmeta-{network.id}",
            "neutron:network_name": switch,
            "neutron:cidrs": " ".join(cidrs),
            "neutron:mtu": str(network.mtu),
            "neutron:project_id": network.project_id,
            records.OPEN_KEY: records.encode_open(network.api_channels),
            **_policy(network),
        }
        addresses = " ".join([network.metadata_mac, *(cidr.partition("/")[0] for cidr in cidrs if "." in cidr)])
        return [
            *("--", "--may-exist", "ls-add", switch),
            *("--", "--may-exist", "lsp-add", switch, name),
            *("--", "lsp-set-type", name, "localport"),
            *("--", "lsp-set-addresses", name, addresses),
            *("--", "set", "Logical_Switch_Port", name, *_setting("external_ids", ids)),
        ]

    def save(self, port):
        self.ovn.nbctl(*self.port_words(port))

    def save_all(self, ports):
        for start in range(0, len(ports), 500):
            self.ovn.nbctl(*(word for port in ports[start : start + 500] for word in self.port_words(port)))

    def port_words(self, port):
        switch = f"neutron-{port.network.id}"
        ids = {
            "neutron:device_owner": "trunk:subport" if port.parent else "compute:nova",
            "neutron:device_id": port.instance_id,
            "neutron:project_id": port.project_id,
            "neutron:network_name": switch,
            "neutron:cidrs": " ".join(port.cidrs),
            **_policy(port),
        }
        nesting = (port.parent.id, port.vlan) if port.parent else ()
        return [
            *("--", "--may-exist", "lsp-add", switch, port.id, *nesting),
            *("--", "set", "Logical_Switch_Port", port.id, f'addresses="{" ".join([port.mac, *port.addresses])}"'),
            *_setting("external_ids", ids),
        ]

    def bind_words(self, port, *hosts):
        """Neutron's binding. Most tests leave it out, so that the first that a host hears of a port is its plug."""
        names = ",".join(host.chassis for host in hosts or [self.host])
        return ["--", "lsp-set-options", port.id, f"requested-chassis={names}"]

    def bind(self, port, *hosts):
        self.ovn.nbctl(*self.bind_words(port, *hosts))

    def delete(self, port):
        self.ovn.nbctl("lsp-del", port.id)

    def publish_channels(self, definitions):
        record = {records.CHANNELS_KEY: records.encode_channels(definitions)}
        self.ovn.nbctl("set", "NB_Global", ".", *_setting("options", record))
