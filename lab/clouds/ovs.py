"""Writes the facts that the L2 extension would, on a br-int that switches as a plain bridge."""

import json

from doorstep.common.contracts import records
from doorstep.common.contracts.records import PortFacts, SubportFacts
from doorstep.hypervisor.ovsdb.database import Database, edit_map
from lab.clouds.base import Cloud
from lab.host import Host


def facts_of(port):
    subports = tuple(
        SubportFacts(each.id, each.vlan, each.mac, each.network.id, tuple(each.cidrs), each.network.mtu)
        for each in port.subports
    )
    facts = PortFacts(
        port_id=port.id,
        project_id=port.project_id,
        network_id=port.network.id,
        mac=port.mac,
        cidrs=tuple(port.cidrs),
        device_id=port.instance_id,
        mtu=port.network.mtu,
        unused_gateways=tuple(filter(None, [port.network.next_hop])),
        channels=tuple(port.network.api_channels),
        subports=subports,
        parent_port_id=port.parent.id if port.parent else None,
        network_policy=tuple(port.network.policy.items()),
        policy=tuple(port.policy.items()),
        network_is_foreign=port.network.project_id != port.project_id,
        arriving=port.arriving,
        created_at=port.created_at,
    )
    return records.encode_facts(facts)


class OvsCloud(Cloud):
    driver = "ovs"

    def __init__(self, lab):
        self.lab = lab
        self.host = self.add_host()
        self._vlans = {}
        self._plugged = set()

    def add_host(self):
        host = Host(self.lab)
        host.add_bridge("br-int")
        return host

    def save_network(self, network):
        self._vlans.setdefault(network.id, len(self._vlans) % 4094 + 1)
        for port in [port for port in self._plugged if port.network is network]:
            self.save(port)

    def save(self, port):
        if port.guest:
            # A large trunk's facts would not fit a command line.
            client = Database("Open_vSwitch", [port.guest.host.ovsdb], {"Open_vSwitch": ["next_cfg"]})
            client.block_until(lambda: client.connected, 60)
            where = [["name", "==", port.guest.tap]]
            client.transact([edit_map("Port", where, "external_ids", {records.FACTS_KEY: facts_of(port)})], 60)
            client.close()

    def save_all(self, ports):
        for port in ports:
            self.save(port)

    def plug_words(self, port, tap, vouched=True):
        self._plugged.add(port)
        vlan = f"tag={self._vlans[port.network.id]}"
        facts = f'external_ids:"{records.FACTS_KEY}"={json.dumps(facts_of(port))}'
        return [*super().plug_words(port, tap, vouched), "--", "set", "Port", tap, vlan, facts]

    def delete(self, port):
        self._plugged.discard(port)
        if port.guest:
            self.unplug(port)

    def publish_channels(self, definitions):
        record = json.dumps(records.encode_channels(definitions))
        self.host.vsctl("set", "Open_vSwitch", ".", f'external_ids:"{records.CHANNELS_KEY}"={record}')
