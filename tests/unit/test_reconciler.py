"""The order of a reconcile, and what it does when a step fails. The host's parts are mocks."""

import pwd
from unittest import mock

import pytest

from doorstep.agent import reconciler
from doorstep.agent.plan.revocation import Connection
from doorstep.agent.snapshot import Skipped, Snapshot
from doorstep.common.errors import HostError
from tests.unit.support import INSTANCES, SETTINGS, TAPS, a_listener, a_port, planned, services

PARTS = ("Gateway", "Proxy", "Responder", "Lease", "Devices", "FlowTable", "connections")


class Host:
    def __init__(self, monkeypatch):
        self.parts = mock.MagicMock()
        for name in PARTS:
            monkeypatch.setattr(reconciler, name, getattr(self.parts, name))
        self.proxy, self.flows = self.parts.Proxy.return_value, self.parts.FlowTable.return_value
        self.parts.Gateway.return_value.namespace = "namespace"
        self.parts.connections.list_connections.return_value = []
        self.flows.apply.side_effect = lambda groups: {}
        self.parts.local.rows, self.lease = {"Port": {}}, self.parts.Lease.return_value
        self.lease.plugs = None
        self.reconciler = reconciler.Reconciler(SETTINGS, mock.Mock(), self.parts.local, pwd.getpwuid(1))

    def reconcile(self, *ports, offered=None):
        self.parts.reset_mock()
        snapshot = Snapshot({each.port_id: each for each in ports})
        return self.reconciler.reconcile(snapshot, planned(*ports)[1], offered or services())

    def called(self, *names):
        return [name for call in self.parts.mock_calls if (name := call[0].replace("()", "")) in names]

    def connect(self, outcome, port=80):
        connection = Connection(outcome.plan.ports["port0"].slots[1].number, port, "peer", 1, True)
        self.parts.connections.list_connections.return_value = [connection]
        return connection


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def test_old_flows_go_first_and_new_ones_come_after_identities_and_records(host):
    host.connect(host.reconcile(a_port()))
    assert host.reconcile(a_port(instance_id=INSTANCES[1])).is_complete
    order = ["FlowTable.withdraw", "Responder.set_table", "Proxy.set_maps", "local.transact", "FlowTable.apply"]
    order += ["connections.abort", "Devices.keep_only"]
    assert host.called(*order) == order


def test_the_lease_rests_on_a_plug_from_before_its_flows_until_haproxy_has_forgotten_it(host):
    first, second, seen = TAPS["tap0"].plug, TAPS["tap1"].plug, []
    host.flows.apply.side_effect = lambda groups: seen.append(host.lease.plugs) or {}
    host.reconcile(a_port(0))
    host.proxy.has_maps = False
    host.reconcile(a_port(1))
    assert (seen, host.lease.plugs) == ([None, {first, second}], {first, second})
    host.proxy.has_maps = True
    host.reconcile(a_port(1))
    assert host.lease.plugs == {second}


def test_a_port_that_only_waits_is_reported_and_leaves_the_plan_as_it_was(host):
    switch, offered, served = planned(a_port())[1], services(), {"port0": a_port()}
    waiting = Skipped("port1", "not opened yet", interface="tap1", waiting=True)
    before, during, after = (
        host.reconciler.reconcile(Snapshot(ports), switch, offered).plan
        for ports in (served, served | {"port1": waiting}, served | {"port1": a_port(1)})
    )
    assert during.skipped == {"port1": waiting}
    assert during.flows is before.flows
    assert (after.skipped, after.ports.keys()) == ({}, {"port0", "port1"})


def test_a_port_that_haproxy_has_not_confirmed_gets_no_flows_and_known_ones_keep_theirs(host):
    host.reconcile(a_port(0))
    host.proxy.has_maps, host.proxy.set_maps.side_effect = False, HostError("HAProxy does not answer")
    outcome = host.reconcile(a_port(0), a_port(1))
    [groups] = host.flows.apply.call_args.args
    assert "port0" in groups and "port1" not in groups
    assert ([each.code for each in outcome.troubles], outcome.served) == (["haproxy"], 0)


@pytest.mark.parametrize("obstacle", ["connection", "stale file"])
def test_a_slot_drains_only_with_no_connection_and_no_failed_step(host, obstacle):
    first = host.reconcile(a_port())
    slot = first.plan.ports["port0"].slots[1].number
    if obstacle == "connection":
        host.connect(first)
    else:
        host.proxy.files_are_current = False
    host.reconcile()
    assert slot in host.reconcile(a_port(1)).plan.slots.draining
    host.parts.connections.list_connections.return_value, host.proxy.files_are_current = [], True
    host.reconcile()
    assert not host.reconcile().plan.slots.draining


def test_a_revocation_cuts_the_connection_and_haproxy_ends_one_that_the_kernel_could_not(host):
    listener = a_listener(networks=["net0"])
    connection = host.connect(host.reconcile(a_port(), offered=services(listener)), port=7)
    host.reconcile(a_port(), offered=services(listener))
    assert not host.called("connections.abort")
    host.reconcile(a_port(), offered=services(a_listener()))
    host.parts.connections.abort.assert_called_once_with("namespace", [connection], set())
    host.proxy.end_sessions.assert_called_once_with([("peer", 1)])


def test_a_port_whose_flows_are_refused_is_skipped_until_it_changes(host):
    host.flows.apply.side_effect = lambda groups: dict.fromkeys(groups.keys() & {"port1"}, "OFPBMC_BAD_VALUE")
    assert host.reconcile(a_port(0), a_port(1)).unready == {"port1"}
    outcome = host.reconcile(a_port(0), a_port(1))
    assert outcome.is_complete and outcome.plan.ports.keys() == {"port0"}
    assert outcome.plan.skipped["port1"].reason == "the switch refuses its flows: OFPBMC_BAD_VALUE"
    assert "port1" in host.reconcile(a_port(0), a_port(1, mtu=1400)).plan.ports


def test_nothing_is_changed_until_the_switch_has_told_its_slots(host):
    host.parts.connections.list_connections.side_effect = HostError("ss failed")
    outcome = host.reconcile(a_port())
    assert (outcome.plan, [each.code for each in outcome.troubles]) == (None, ["flows"])
    assert not host.called("Proxy.set_maps", "FlowTable.apply", "Devices.keep_only")
