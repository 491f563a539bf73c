"""Real Nova serves guests, with no Neutron to install."""

import gzip
import json
import os

import pytest

from lab.deployment import Deployment
from lab.openstack.nova import Nova
from lab.site import Lab
from lab.system import wait_until
from lab.traffic import META_DATA


@pytest.fixture(scope="module")
def nova():
    with Lab() as lab:
        yield Nova(lab)


@pytest.mark.core
@pytest.mark.parametrize("driver", ["ovn", "ovs"])
def test_guests_with_one_address_each_get_what_nova_holds_for_them(nova, driver):
    site, ports = Deployment(nova.lab, driver, nova=nova), {}
    for user_data in (gzip.compress(b"#cloud-config\n" * 100), b"\xff\xfe\x00" + os.urandom(40_000)):
        instance = nova.add_instance(user_data=user_data, metadata={"role": "Größe"})
        ports[user_data] = site.boot(instance_id=instance.id, project_id=instance.project_id)
    assert len({tuple(port.addresses) for port in ports.values()}) == 1
    for user_data, port in ports.items():
        for family in (4, 6):
            assert port.guest.request("/openstack/latest/user_data", family=family, timeout=60).body == user_data

    # With a subport, the responder fetches Nova's document and adds to it.
    subport = site.cloud.add_subport(port, site.cloud.network("10.5.0.0/24"), 7)
    wait_until(lambda: site.port_report(port)["subports"] == 1, "the subport", 60)
    document = json.loads(port.guest.request(META_DATA, timeout=60).body)
    assert (document["uuid"], document["meta"]["role"]) == (port.instance_id, "Größe")
    assert subport.id in document["meta"][f"trunk_details::{port.mac}"]
    assert "Traceback" not in site.logs()
