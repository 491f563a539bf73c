"""A guest gets its own data or none, whatever a tenant writes and however ports are reused."""

import json
import random

import pytest

from lab.churn import reuse_cycles
from lab.clouds.base import new_id
from lab.system import ip, wait_until
from lab.traffic import META_DATA
from tests.system.support import is_silent, who

OPTIONS = {"requests_per_second": 0}


@pytest.mark.parametrize(
    "device_id",
    ["x; shutdown frontend metadata", "../../etc/passwd", "%[src] ${HOME} \"'\n\r", "é" * 255, ""],
    ids=["command", "path", "quoting", "long", "empty"],
)
def test_a_device_id_that_is_no_uuid_is_skipped_and_logged_once(site, device_id):
    neighbour = site.boot()
    port = site.cloud.boot(neighbour.network, instance_id=device_id, vouched=False)
    site.wait_skipped(port, "device_id")
    assert is_silent(port.guest)
    assert who(site.boot(neighbour.network).guest)
    assert who(neighbour.guest) == neighbour.instance_id
    assert site.doorstep.agent.output().count(port.id) == 1


def test_a_device_id_must_be_the_vm_on_the_interface(site):
    victim, port = site.boot(), site.boot()
    port.instance_id = victim.instance_id
    site.cloud.save(port)
    site.wait_skipped(port, "is not the VM on its interface")
    assert is_silent(port.guest)


def test_the_project_is_always_the_ports(site):
    victim = site.boot()
    port = site.boot(instance_id=victim.instance_id, project_id="another", vouched=False)
    port.guest.request(META_DATA)
    assert site.nova.received[-1].header("X-Tenant-ID") == ["another"]


@pytest.mark.core
def test_a_guest_that_takes_a_neighbours_addresses_gets_nothing(site):
    victim = site.boot()
    thief = site.boot(victim.network)
    ip(f"address add {victim.cidrs[0]} dev eth0", namespace=thief.guest.namespace)
    assert is_silent(thief.guest, source=victim.addresses[0])
    neighbour = thief.guest.run("ip", "-j", "neighbour", "show", victim.network.next_hop).stdout
    ip(
        f"link set eth0 address {victim.mac}",
        f"neighbour replace {victim.network.next_hop} lladdr {json.loads(neighbour)[0]['lladdr']} dev eth0",
        namespace=thief.guest.namespace,
    )
    assert is_silent(thief.guest, source=victim.addresses[0])
    assert who(victim.guest) == victim.instance_id


@pytest.mark.core
def test_a_port_that_moves_to_another_instance_loses_its_connections(site):
    port = site.boot(vouched=False)
    held = port.guest.http()
    held.request("GET", META_DATA)
    assert port.instance_id in held.getresponse().read().decode()
    port.instance_id = new_id()
    site.cloud.save(port)
    wait_until(lambda: site.port_report(port)["instance_id"] == port.instance_id, "the new instance", 60)
    assert who(port.guest) == port.instance_id
    with pytest.raises(ConnectionError):
        held.request("GET", META_DATA)
        held.getresponse()


def test_no_wrong_answer_while_one_address_passes_from_port_to_port(site):
    """The soak command runs the same cycle a thousand times."""
    result = reuse_cycles(site, cycles=40, chance=random.Random(7))
    assert result.wrong == []
    assert result.answers >= 40
