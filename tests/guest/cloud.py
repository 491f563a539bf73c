"""Real Neutron (ML2/OVN) and real Nova, with one hypervisor that uses Nova and one that uses metadata_dir."""

import uuid
from dataclasses import dataclass

from lab.agent import Doorstep
from lab.guest import Guest
from lab.host import Host
from lab.openstack.neutron import Neutron
from lab.openstack.nova import Nova
from lab.ovn import OvnCentral

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGxhYg deploy"


@dataclass
class Server:
    id: str
    port: dict
    guest: Guest


class Cloud:
    def __init__(self, lab):
        self.lab = lab
        ovn = OvnCentral(lab)
        self.neutron = Neutron(lab, ovn, channels=True, wait=False)
        self.nova = Nova(lab, wait=False)
        self.metadata_dir = lab.folder("instances")
        self.agents = {
            "nova": Doorstep(Host(lab, ovn), self.nova, ovn),
            "metadata_dir": Doorstep(Host(lab, ovn), None, ovn, metadata_dir=self.metadata_dir),
        }
        self.neutron.wait()
        self.nova.wait()
        self.tenant = self.neutron.client()

    def port(self, network, **fields):
        return self.tenant.create("port", network_id=network["id"], **fields)

    def server(self, port, backend="nova", name="web1", user_data=None, metadata=None, key=KEY):
        """An instance on that port, whose guest Doorstep is serving."""
        instance_id, cidrs = str(uuid.uuid4()), self.tenant.cidrs(port)
        mtu = self.tenant.show("network", port["network_id"])["mtu"]
        if backend == "nova":
            nic = {"id": port["id"], "mac": port["mac_address"], "network_id": port["network_id"]}
            nic |= {"cidrs": cidrs, "mtu": mtu, "dhcp": True}
            self.nova.add_instance(
                instance_id, port["project_id"], name, user_data, {"deploy": key}, metadata, ports=[nic]
            )
        else:
            self._write_folder(instance_id, name, user_data, metadata or {}, key)
        agent = self.agents[backend]
        guest = Guest(agent.host, port["mac_address"], cidrs, mtu=mtu)
        self.neutron.bind(port, agent.host, instance_id)
        identity = f"external_ids:iface-id={port['id']}", f"external_ids:vm-uuid={instance_id}"
        agent.host.vsctl("add-port", "br-int", guest.tap, "--", "set", "Interface", guest.tap, *identity)
        self.neutron.wait_active(port)
        agent.wait_ready(port["id"])
        return Server(instance_id, port, guest)

    def _write_folder(self, instance_id, name, user_data, metadata, key):
        folder = self.metadata_dir / instance_id
        folder.mkdir()
        lines = [f'name = "{name}"', f'public_keys.deploy = "{key}"', "[meta]"]
        lines += [f'"{item}" = "{value}"' for item, value in metadata.items()]
        (folder / "instance.toml").write_text("\n".join(lines))
        if user_data is not None:
            (folder / "user_data").write_bytes(user_data)

    def trunk(self, parent):
        return self.tenant.create("trunk", port_id=parent["id"])

    def add_subport(self, trunk, port, vlan):
        subport = {"port_id": port["id"], "segmentation_type": "vlan", "segmentation_id": vlan}
        self.tenant.call("PUT", f"trunks/{trunk['id']}/add_subports", {"sub_ports": [subport]})

    def remove_subport(self, trunk, port):
        self.tenant.call("PUT", f"trunks/{trunk['id']}/remove_subports", {"sub_ports": [{"port_id": port["id"]}]})
