"""What the service plugin leaves in OVN's Southbound database, and how it is repaired."""

import signal

import pytest

from doorstep.common.contracts import records
from tests.openstack.cloud import CHANNEL, OPEN, eventually, stored


class Published:
    """A channel that is open on a network, and a trunk there."""

    def __init__(self, cloud):
        self.cloud, self.tenant = cloud, cloud.neutron.client()
        self.channel = cloud.channel(projects=[self.tenant.project_id])
        self.network = self.tenant.network("10.0.0.0/24", **{OPEN: [self.channel["id"]]})
        self.parent = self.tenant.create("port", network_id=self.network["id"])
        self.trunk = self.tenant.create("trunk", port_id=self.parent["id"])
        self.complete = self.channel["port"], (self.channel["id"],), self.trunk["id"]
        eventually(self.southbound, self.complete)

    def metadata_port(self):
        ports = self.cloud.admin.list("port", device_id=f"ovnmeta-{self.network['id']}")
        return ports[0]["id"] if ports else "none"

    def southbound(self):
        """The channel's port, the network's open channels and the parent's trunk ID."""
        sbctl = self.cloud.ovn.sbctl
        definitions = stored(sbctl, "SB_Global", ".", "options", records.CHANNELS_KEY)
        channel = definitions and records.decode_channels(definitions)[0].get(self.channel["id"])
        opened = stored(sbctl, "Port_Binding", self.metadata_port(), "external_ids", records.OPEN_KEY)
        trunk_id = stored(sbctl, "Port_Binding", self.parent["id"], "external_ids", records.TRUNK_KEY)
        return channel and channel.port, opened and records.decode_open(opened), trunk_id

    def damage(self):
        self.cloud.ovn.nbctl(
            *("--wait=sb", "remove", "NB_Global", ".", "options", f'"{records.CHANNELS_KEY}"', "--"),
            *("remove", "Logical_Switch_Port", self.metadata_port(), "external_ids", f'"{records.OPEN_KEY}"'),
            *("--", "set", "Logical_Switch_Port", self.parent["id"], f'external_ids:"{records.TRUNK_KEY}"=x'),
        )


@pytest.fixture
def published(ovn_cloud):
    return Published(ovn_cloud)


def test_records_follow_the_api(ovn_cloud, published):
    ovn_cloud.admin.update(CHANNEL, published.channel["id"], port=1998, projects=[])
    published.tenant.delete("trunk", published.trunk["id"])
    eventually(published.southbound, (1998, None, None))
    ovn_cloud.admin.delete(CHANNEL, published.channel["id"])
    eventually(published.southbound, (None, None, None))


def test_damaged_keys_are_put_back(published):
    published.damage()
    eventually(published.southbound, published.complete)


def test_a_recreated_metadata_port_gets_its_channels(ovn_cloud, published):
    old = published.metadata_port()
    ovn_cloud.admin.delete("port", old)
    published.tenant.create("subnet", network_id=published.network["id"], cidr="10.0.1.0/24", ip_version=4)
    assert published.metadata_port() not in (old, "none")
    eventually(published.southbound, published.complete)


def test_ports_that_a_database_sync_rebuilds_get_their_keys(ovn_cloud, published):
    ovn_cloud.ovn.nbctl("--wait=sb", "lsp-del", published.metadata_port(), "--", "lsp-del", published.parent["id"])
    assert published.southbound()[1:] == (None, None)
    ovn_cloud.neutron.run("neutron-ovn-db-sync-util", "--ovn-neutron_sync_mode", "repair")
    eventually(published.southbound, published.complete)


def test_the_maintenance_worker_makes_up_for_missed_writes(ovn_cloud, published):
    # Behind the API's back, as if its worker had died just after the commit.
    ovn_cloud.neutron.database.sql(f"DELETE FROM doorstep_openings WHERE network_id = '{published.network['id']}'")
    assert published.southbound() == published.complete
    worker = ovn_cloud.neutron.daemon("neutron-ovn-maintenance-worker")
    try:
        eventually(published.southbound, (published.channel["port"], None, published.trunk["id"]), 180)
    finally:
        worker.stop(signal.SIGKILL)
