"""While the agent is away, the switch's database server keeps a new VM from an old one's flows."""

import contextlib
import re

import pytest

from doorstep.common.contracts.devices import MARKER_PORT
from doorstep.common.system.daemons import TRIPWIRE_KEEPER, Mark
from lab.churn import frozen_agent, killed_agent, plug_at_same_number, stopped_agent, unplug_and_wait
from lab.clouds.base import Port
from lab.deployment import Deployment
from lab.faults import restart_local_database
from lab.system import kill, wait_until
from lab.traffic import Poller
from tests.system.support import is_silent, who


def numbered_guest(site):
    port = site.cloud.port(site.cloud.network())
    plug_at_same_number(site.cloud, port, site.cloud.guest_for(port))
    site.wait_served(port)
    return port


def hand_on(site, old, numbered=True):
    """Returns once the switch and OVN would carry the new guest's packets."""
    guest, new = old.guest, Port(old.network, old.cidrs, old.mac)
    unplug_and_wait(old)
    site.cloud.delete(old)
    site.cloud.save(new)
    plug_at_same_number(site.cloud, new, guest) if numbered else site.cloud.plug(new, guest)
    wait_for_switch(site, new)
    return new


def wait_for_switch(site, port):
    site.host.vsctl("wait-until", "Interface", port.guest.tap, "ofport>0")
    if site.cloud.ovn:
        site.host.vsctl("wait-until", "Interface", port.guest.tap, "external_ids:ovn-installed=true")
        site.cloud.ovn.nbctl("--wait=hv", "sync")


def standing(site):
    usage = site.host.run("ovs-appctl", "-t", "ovsdb-server", "memory/show", check=False).stdout
    return sum(map(int, re.findall(r"triggers:(\d+)", usage)))


def wait_all_standing(site):
    wait_until(
        lambda: standing(site) == sum("slots" in port for port in site.report()["ports"]),
        "a tripwire for each port and no other",
    )


def markers(site):
    return [name for name in site.host.vsctl("list-ports", "br-doorstep").split() if name.startswith(MARKER_PORT)]


def keepers(site):
    return sorted(Mark(TRIPWIRE_KEEPER, site.state).processes())


@pytest.mark.parametrize("away", [frozen_agent, stopped_agent, killed_agent])
def test_a_vm_that_takes_an_old_ones_place_gets_nothing_until_the_agent_is_back(site, away):
    old = numbered_guest(site)
    neighbour = site.boot(old.network)
    with Poller(neighbour.guest, neighbour.instance_id) as poller:
        with away(site):
            new = hand_on(site, old)
            assert is_silent(new.guest)
            poller.wait_for_more()
            assert [site.host.vsctl("get", "Interface", name, "error") for name in markers(site)] == ["[]", "[]"]
        site.wait_served(new)
    assert (who(new.guest), poller.failures, poller.wrong) == (new.instance_id, [], [])
    wait_until(lambda: not markers(site), "the marker to go")
    site.cloud.destroy(new)


def test_a_new_vm_with_a_departed_guests_mac_on_another_network_costs_nobody_anything(site):
    neighbour = site.boot()
    leaving = site.boot(neighbour.network)
    with stopped_agent(site), Poller(neighbour.guest, neighbour.instance_id) as poller:
        unplug_and_wait(leaving)
        wait_for_switch(site, twin := site.cloud.boot(site.cloud.network(), mac=leaving.mac))
        poller.wait_for_more()
    site.wait_served(twin)
    assert (who(twin.guest), poller.failures) == (twin.instance_id, [])


def test_on_the_ovs_driver_a_vm_with_another_mac_gets_nothing_at_an_old_ones_number(lab):
    site = Deployment(lab, "ovs")
    old = numbered_guest(site)
    with frozen_agent(site):
        new = Port(old.network, old.cidrs)
        unplug_and_wait(old)
        plug_at_same_number(site.cloud, new, site.cloud.guest_for(new))
        wait_for_switch(site, new)
        assert is_silent(new.guest)
    site.wait_served(new)
    assert who(new.guest) == new.instance_id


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


def test_one_keeper_holds_them_and_is_replaced_if_it_dies(site):
    site.boot()
    for _ in range(2):
        with stopped_agent(site):
            assert len(keepers(site)) == 1
        wait_all_standing(site)
        [keeper] = wait_until(lambda: len(found := keepers(site)) == 1 and found, "the last keeper to be ended")
    kill(keeper)
    wait_until(lambda: keepers(site) not in ([], [keeper]), "a new keeper")


def test_status_says_when_none_stands(site):
    def codes():
        return [each["code"] for each in site.doorstep.status()["troubles"]]

    site.boot()
    with stopped_agent(site):
        assert "tripwires_down" not in codes()
        restart_local_database(site)
        assert "tripwires_down" in codes()
    wait_until(lambda: "tripwires_down" not in codes(), "the tripwires")


def test_an_unplug_beside_a_skipped_port_or_a_trunks_patch_with_the_same_mac_trips_nothing(site):
    neighbour = site.boot()
    leaving = site.boot(neighbour.network)
    site.wait_skipped(site.cloud.boot(site.cloud.network(), mac=leaving.mac, instance_id=""), "device_id")
    # Neutron's patch ports on a trunk's bridge carry the MAC too, and their numbers start again from 1.
    number = site.host.vsctl("get", "Interface", leaving.guest.tap, "ofport")
    site.host.add_bridge("tbr-0")
    settings = "type=internal", f"ofport_request={number}", f'external_ids:attached-mac="{leaving.mac}"'
    site.host.vsctl("add-port", "tbr-0", "spt-0", "--", "set", "Interface", "spt-0", *settings)
    site.boot()
    with frozen_agent(site):
        unplug_and_wait(leaving)
        assert who(neighbour.guest) == neighbour.instance_id
    site.host.vsctl("del-br", "tbr-0")


@pytest.fixture
def cut_off(lab):
    """Gives a site, and a function that restarts its agent with no Southbound database and no keeper."""
    site = Deployment(lab, "ovn", start=False)
    ovn, path = site.cloud.ovn, lab.directory / "relay.sock"
    relay = lab.daemon("relay", "ovsdb-server", f"--remote=punix:{path}", f"relay:OVN_Southbound:{ovn.sb}", env=ovn.env)
    site.doorstep.configure({"ovn": {"ovn_sb_connection": f"unix:{path}"}})
    site.doorstep.start()

    @contextlib.contextmanager
    def agent_away():
        relay.stop()
        site.doorstep.stop()
        for pid in keepers(site):
            kill(pid)
        yield
        site.doorstep.start(wait=False)
        wait_until(lambda: "southbound_away" in site.doorstep.command("status").stdout, "the agent")

    return site, relay, agent_away


def test_with_no_southbound_database_a_guest_that_has_gone_still_loses_its_flows(cut_off):
    site, relay, agent_away = cut_off
    stays, before, during, frozen = site.boot(), *(site.boot() for _ in range(3))
    subport = site.cloud.add_subport(before, site.cloud.network(), 5)
    wait_until(lambda: site.is_ready(subport), "the subport")
    with agent_away():
        heirs = [hand_on(site, before, numbered=False)]
    wait_until(lambda: not {before.mac, subport.mac} & set(re.findall(r"[0-9a-f:]{17}", str(site.flows()))), "no flows")
    heirs.append(hand_on(site, during, numbered=False))
    restart_local_database(site)
    wait_until(lambda: standing(site) == 2, "the tripwires of the two that are left")
    with frozen_agent(site):
        heirs.append(hand_on(site, frozen, numbered=False))
        assert all(is_silent(each.guest) for each in heirs)
    assert who(stays.guest) == stays.instance_id
    relay.start()
    for each in heirs:
        assert each.instance_id in each.guest.wait_served().text


def test_with_no_southbound_database_flows_that_nothing_vouches_for_are_removed(cut_off):
    site, _, agent_away = cut_off
    port = site.boot()
    with agent_away():
        (site.state.path / "report.v1.json").unlink()
    wait_until(lambda: port.mac not in "".join(site.flows()), "the flows to go")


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
