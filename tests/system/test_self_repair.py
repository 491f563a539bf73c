"""Service returns unaided after any part of the host is restarted or tampered with."""

import re

import pytest

from lab.deployment import Deployment
from lab.faults import FAULTS
from lab.host import DATAPATH
from lab.system import wait_until
from lab.traffic import Poller
from tests.system.support import is_silent, who

CORE = ("flows deleted", "namespace deleted")


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.core) if n in CORE else n for n in FAULTS])
def test_service_returns(site, name):
    port = site.boot()
    FAULTS[name](site)
    wait_until(lambda: (answer := port.guest.answer_or_none(timeout=1)) and answer.status == 200, "service", 60)
    new = site.boot()
    for each in (port, new):
        site.wait_served(each)
        assert who(each.guest, family=6, timeout=30) == each.instance_id
    wait_until(lambda: not site.troubles(), "the troubles to pass", 60)
    assert site.host.vsctl("get", "Bridge", "br-doorstep", "fail_mode") == "secure"


@pytest.mark.core
def test_known_guests_are_served_while_the_local_database_is_away(site):
    port = site.boot()
    flows = site.flows()
    with Poller(port.guest, port.instance_id) as poller:
        site.host.ovsdb_server.stop()
        wait_until(lambda: "ovsdb_away" in site.troubles(), "the database to be missed")
        # The userspace switch itself forwards nothing without its database, so there requests wait.
        if DATAPATH == "system":
            poller.wait_for_more()
        site.host.ovsdb_server.start()
        wait_until(lambda: not site.troubles(), "the database")
        poller.wait_for_more()
    assert (poller.failures, poller.wrong, site.flows()) == ([], [], flows)


def test_known_guests_are_served_while_the_southbound_database_is_away(lab):
    site = Deployment(lab, "ovn")
    port, leaves = site.boot(), site.boot()
    flows = site.flows()
    with Poller(port.guest, port.instance_id) as poller:
        site.cloud.ovn.sb_server.stop()
        wait_until(lambda: "southbound_away" in site.troubles(), "the database to be missed")
        poller.wait_for_more()
        # An agent that starts with half the facts must remove nothing.
        site.doorstep.stop()
        site.doorstep.start(wait=False)
        wait_until(
            lambda: "no connection to the Southbound" in site.doorstep.agent.output().rpartition("driver")[2], "a start"
        )
        assert site.flows() == flows
        site.cloud.ovn.sb_server.start()
        wait_until(lambda: site.is_ready(port), "the Southbound database")
        site.cloud.ovn.sb_server.stop()
        site.cloud.unplug(leaves)
        wait_until(lambda: leaves.mac not in "".join(site.flows()), "an unplugged port to lose its flows")
    assert (poller.failures, poller.wrong) == ([], [])


def youngest_flow(site, bridge):
    return min(map(float, re.findall(r"duration=([\d.]+)s", site.host.ofctl("dump-flows", bridge, "table=0"))))


def test_the_audit_puts_right_a_flow_changed_in_place_and_rewrites_no_other(lab):
    untouched = Deployment(lab, "ovn")
    untouched.boot()
    site = Deployment(lab, "ovs")
    port = site.boot()
    site.host.ofctl("mod-flows", "br-doorstep", "table=0,ip,actions=drop")
    wait_until(lambda: is_silent(port.guest), "the damage")
    port.guest.wait_served(within=60)
    # A rewrite would have made these new. The first host's audit was due before the second's.
    assert min(youngest_flow(site, "br-int"), youngest_flow(untouched, "br-doorstep")) > 15
