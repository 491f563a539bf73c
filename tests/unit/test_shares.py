"""Who counts as one VM, and how slots, old workers, resolver threads and allowances are shared out."""

import socket
import threading

import pytest

from doorstep.agent.plan import shares
from doorstep.agent.plan.retirement import MOST_OLD_WORKERS, OLD_WORKERS_PER_VM, workers_to_end
from doorstep.agent.sources import names
from doorstep.hypervisor.state import StateDirectory
from doorstep.responder import retries
from doorstep.responder.udp.backends import SILENCE_SECONDS, Pool
from lab.system import wait_until
from tests.unit.support import INSTANCES, a_port, planned


def test_a_vms_nics_and_subports_have_one_share_which_no_other_project_can_join():
    ports = [
        a_port(0),
        a_port(1, instance_id=INSTANCES[0]),
        a_port(2, instance_id=None, vouched=False, parent_port_id="port1", project_id="other"),
        a_port(3, instance_id=INSTANCES[0], vouched=False),
        a_port(4, instance_id=INSTANCES[0], vouched=False),
        a_port(5, instance_id=INSTANCES[0], vouched=False, project_id="other"),
        a_port(6),
    ]
    plan, _ = planned(*ports)
    keys = [plan.ports[port.port_id].entry.share for port in ports]
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 3, 5, 6]


def test_subports_past_a_vms_share_of_slots_are_skipped_and_its_nics_and_neighbours_are_not(monkeypatch):
    monkeypatch.setattr(shares, "SLOTS_PER_VM", 6)
    subports = [a_port(number, instance_id=None, parent_port_id="port4") for number in range(3)]
    plan, _ = planned(*subports, a_port(3), a_port(4))
    assert {port_id: each.reason for port_id, each in plan.skipped.items()} == {"port2": shares.OVER_SHARE}
    claims = [(a_port(number, share="one"), [number, 10 + number]) for number in range(4)]
    assert shares.over_their_share(claims, assigned={1, 2, 3}) == {"port0"}


def test_the_old_workers_that_end_are_those_of_the_vm_that_keeps_the_most():
    workers = {number: {"greedy", "its twin"} for number in range(MOST_OLD_WORKERS)}
    assert workers_to_end(workers) == []
    workers |= {0: {"greedy", "a"}, 1: {"b"}, 2: {"greedy", "b"}, 100: {"a"}, 101: set()}
    assert workers_to_end(workers) == [3, 4]


def test_a_vm_loses_the_oldest_workers_that_it_alone_keeps_beyond_its_share():
    workers = {0: {"greedy", "a"}, 1: {"a"}, **{number: {"greedy"} for number in range(2, 2 + OLD_WORKERS_PER_VM)}}
    assert workers_to_end(workers) == []
    assert workers_to_end(workers | {100: {"greedy"}, 101: {"greedy"}, 102: set()}) == [2, 3]


def test_one_vm_cannot_spend_the_hosts_retries_but_many_can():
    budget = retries.Budget()
    for _ in range(1000):
        budget.charge("greedy")
    assert not budget.allows("greedy") and budget.allows("neighbour")
    for number in range(1000):
        budget.charge(f"vm{number}")
    assert not budget.allows("neighbour")


def test_silence_takes_a_udp_backend_from_one_vm_and_from_all_only_when_two_meet_it():
    pool = Pool()
    pool.update([("192.0.2.1", 1), ("192.0.2.2", 1)], None, "connection")
    quiet, other = pool.backends
    pool.has_replies = True
    for share, is_up in (("odd", True), ("second", False)):
        quiet.unanswered_since[share] = 0
        pool.note_silence(SILENCE_SECONDS + 1)
        assert pool.should_leave(quiet, share) and not pool.should_leave(quiet, "neighbour")
        assert {pool.pick(share), pool.pick(share)} == {other}
        assert quiet.is_up == is_up == (quiet in {pool.pick("neighbour"), pool.pick("neighbour")})
    quiet.has_replied()
    assert quiet.is_up and not pool.should_leave(quiet, "odd")


class Dns:
    """A name that starts with "dead" gets no answer, and one in `denied` does not exist."""

    def __init__(self):
        self.denied, self.asked, self.ended = set(), [], threading.Event()

    def __call__(self, name, *_, **__):
        self.asked.append(name)
        if name.startswith("dead"):
            self.ended.wait(60)
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        if name in self.denied:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(0, 0, 0, "", ("192.0.2.1", 0))]


@pytest.fixture
def dns(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", server := Dns())
    yield server
    server.ended.set()


@pytest.fixture
def resolver(tmp_path, dns):
    directory = StateDirectory(tmp_path)
    directory.create()
    resolver = names.Names(directory, lambda: None)
    yield resolver
    # No name may be left waiting, or it would go to the real resolver.
    resolver.resolve([])


def dead(channel):
    return [f"dead{channel}-{number}" for number in range(32)]


def test_a_channels_dead_names_take_only_its_own_threads(dns, resolver):
    wait_until(lambda: "good" in resolver.resolve([], [dead(0), ["good"]]), "the good name")
    wait_until(lambda: len(dns.asked) == names.THREADS_PER_GROUP + 1, "the dead names to be asked for")
    assert resolver.waits >= 32 - names.THREADS_PER_GROUP


def test_novas_name_waits_for_no_channel(dns, resolver):
    channels = list(map(dead, range(20)))
    resolver.resolve([], channels)
    wait_until(lambda: "nova" in resolver.resolve(["nova"], channels), "Nova's name")
    wait_until(lambda: len(dns.asked) == names.MOST_THREADS + 1, "every thread to be busy")


def test_a_thousand_names_arrive_in_a_few_configurations(dns, resolver):
    channels, seen = [[f"name{number}"] for number in range(1000)], set()
    wait_until(lambda: seen.add(len(resolver.resolve([], channels))) or 1000 in seen, "all the names", 60)
    assert len(seen) <= 4


def test_a_name_outlasts_a_passing_denial_but_not_a_lasting_one(dns, resolver, monkeypatch):
    monkeypatch.setattr(names, "REFRESH_SECONDS", 0)
    first = wait_until(lambda: resolver.resolve(["nova"]), "the answer")
    dns.denied, dns.asked = {"nova"}, []
    wait_until(lambda: resolver.resolve(["nova"]) is not first or len(dns.asked) > 3, "several denials")
    assert resolver.resolve(["nova"]) is first
    monkeypatch.setattr(names, "DENIAL_SECONDS", 0)
    wait_until(lambda: not resolver.resolve(["nova"]), "the name to go")
