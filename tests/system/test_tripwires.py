"""While the agent is away, the switch's database server keeps a new VM from an old one's flows."""

import re
from pathlib import Path

import pytest

from lab.churn import frozen_agent, plug_at_same_number, stopped_agent, unplug_and_wait
from lab.clouds.base import Port
from lab.deployment import Deployment
from lab.system import processes_in, wait_until
from tests.system.support import is_silent, who


def numbered_guest(site):
    port = site.cloud.port(site.cloud.network())
    plug_at_same_number(site.cloud, port, site.cloud.guest_for(port))
    site.wait_served(port)
    return port


def hand_on(site, old):
    """Returns once the switch and OVN would carry the new guest's packets."""
    guest, new = old.guest, Port(old.network, old.cidrs, old.mac)
    unplug_and_wait(old)
    site.cloud.delete(old)
    site.cloud.save(new)
    plug_at_same_number(site.cloud, new, guest)
    wait_for_switch(site, new)
    return new


def wait_for_switch(site, port):
    site.host.vsctl("wait-until", "Interface", port.guest.tap, "ofport>0")
    if site.cloud.ovn:
        site.host.vsctl("wait-until", "Interface", port.guest.tap, "external_ids:ovn-installed=true")
        site.cloud.ovn.nbctl("--wait=hv", "sync")


def wait_all_standing(site):
    def standing():
        usage = site.host.run("ovs-appctl", "-t", "ovsdb-server", "memory/show", check=False).stdout
        return sum(map(int, re.findall(r"triggers:(\d+)", usage)))

    each_port = 1 if site.cloud.ovn else 2
    wait_until(lambda: standing() == each_port * len(site.report()["ports"]), "tripwires for each port and no other")


def keepers(site):
    return [pid for pid in processes_in(site.host.namespace) if Path(f"/proc/{pid}/comm").read_text() == "cat\n"]


@pytest.mark.parametrize("away", [frozen_agent, stopped_agent])
def test_a_vm_that_takes_an_old_ones_place_gets_nothing_until_the_agent_is_back(site, away):
    old, elsewhere = numbered_guest(site), site.boot()
    with away(site):
        new = hand_on(site, old)
        assert is_silent(new.guest)
        if site.cloud.ovn:
            assert who(elsewhere.guest) == elsewhere.instance_id
        if away is stopped_agent:
            assert "attachment_missing" in [each["code"] for each in site.doorstep.status()["troubles"]]
    site.wait_served(new)
    assert [who(port.guest) for port in (new, elsewhere)] == [new.instance_id, elsewhere.instance_id]
    site.cloud.destroy(new)


def test_they_stand_again_after_the_database_restarts(site):
    old = numbered_guest(site)
    site.host.ovsdb_server.stop()
    site.host.ovsdb_server.start()
    wait_all_standing(site)
    with frozen_agent(site):
        new = hand_on(site, old)
        assert is_silent(new.guest)
    site.cloud.destroy(new)


def test_a_vm_that_is_plugged_again_or_has_a_twin_elsewhere_trips_nothing(site):
    rebooting = numbered_guest(site)
    leaving = site.boot(rebooting.network)
    site.boot(mac=leaving.mac)
    with stopped_agent(site):
        guest = rebooting.guest
        unplug_and_wait(rebooting)
        plug_at_same_number(site.cloud, rebooting, guest)
        unplug_and_wait(leaving)
        wait_for_switch(site, rebooting)
        assert who(guest) == rebooting.instance_id
    site.cloud.destroy(rebooting)


def test_one_keeper_holds_them_while_the_agent_is_stopped_and_none_while_it_runs(site):
    site.boot()
    for _ in range(2):
        with stopped_agent(site):
            assert len(keepers(site)) == 1
        wait_until(lambda: not keepers(site), "the keeper to be ended")


def test_cleanup_ends_the_keeper(lab):
    site = Deployment(lab, "ovs")
    site.boot()
    site.doorstep.stop()
    assert keepers(site)
    site.doorstep.command("cleanup", check=True)
    assert not keepers(site)


def test_a_port_that_goes_takes_its_tripwires_with_it(site):
    port = site.boot(site.boot().network)
    site.cloud.destroy(port)
    wait_until(lambda: not site.port_report(port), "the port to go")
    wait_all_standing(site)
