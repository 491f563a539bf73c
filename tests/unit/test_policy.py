"""Policies as they are written, stored and passed on, and boot windows."""

import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorstep.agent.snapshot import Snapshot
from doorstep.agent.sources.memory import Memory
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import lease, paths, records
from doorstep.common.contracts.guards import LONG_AGO
from doorstep.common.contracts.records import PortFacts
from doorstep.common.errors import InputError
from doorstep.common.model import policy
from doorstep.common.model.switch import Interface, Switch
from doorstep.hypervisor import qemu
from doorstep.hypervisor.haproxy_master import map_lines
from doorstep.hypervisor.qemu import Process
from doorstep.hypervisor.state import StateDirectory
from doorstep.neutron.l2.policies import Policies, with_policies
from tests.unit.support import INSTANCES, a_port, planned, services

FACTS = PortFacts("port", "project", "network", "fa:16:3e:00:00:01", ("10.0.0.5/24",))
WORDS = st.sampled_from(("true", " No ", "1", "64", "65", "boot", "after-boot", "REQUIRED", "1|x", "\u0661"))
VALUES = st.one_of(WORDS, st.none(), st.booleans(), st.integers(-1, 70), st.floats(), st.text(), st.lists(WORDS))
KEYED = st.fixed_dictionaries(
    {},
    optional={
        "enabled": st.booleans(),
        "hop_limit": st.integers(0, 3),
        "boot_seconds": st.sampled_from((1, 900, 2000)),
        "tokens": st.sampled_from(policy.TOKENS),
        "identity": st.sampled_from(policy.IDENTITY),
    },
).map(policy.parse_overrides)
OBJECTS = st.dictionaries(st.one_of(st.sampled_from(policy.KEYS), st.text(max_size=5)), VALUES, max_size=3)


@given(OBJECTS)
def test_any_object_is_refused_by_name_or_reaches_the_map_as_plain_text(written):
    omissions = []
    usable = records.decode_policy(records.encode({"policy": written}), omissions)
    try:
        assert (policy.parse_overrides(written), omissions) == (usable, [])
    except InputError as error:
        assert omissions and any(key in str(error) or repr(key) in str(error) for key in written)
    assert records.decode_facts(records.encode_facts(replace(FACTS, policy=usable))).policy == usable
    assert all(map_lines(planned(a_port(policy=usable))[0].slots_map))


@pytest.mark.parametrize("value", [True, 1.0, "1.0", -1, 65, "", [1], "9" * 5000])
def test_a_hop_limit_is_a_small_whole_number(value):
    with pytest.raises(InputError, match="hop_limit must be a whole number from 0 to 64"):
        policy.parse_overrides({"hop_limit": value})


def test_assignments_are_read_as_people_type_them():
    words = ["Hop-Limit = 1, tokens=After-Boot,", "enabled=no"]
    assert policy.parse_assignments(words) == (("enabled", False), ("hop_limit", 1), ("tokens", "after_boot"))
    for word, complaint in (("tokens", "KEY=VALUE"), ("token=required", "'tokens'"), ("enabled=1,Enabled=0", "twice")):
        with pytest.raises(InputError, match=complaint):
            policy.parse_assignments([word])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("hop_limt = 1", "did you mean 'hop_limit'"),
        ("tokens = yes", "must be optional, required or after_boot"),
        ("boot_seconds =", "must not be empty"),
        ("aliases = a b", "host name 'a b'"),
    ],
)
def test_a_wrong_option_is_refused_with_its_line(tmp_path, line, complaint):
    (file := tmp_path / "agent.conf").write_text(f"[metadata_policy]\n{line}\n")
    with pytest.raises(InputError, match=f"line 2.*{complaint}"):
        ConfigSource([file]).load()


def test_a_token_key_is_the_instances_own_and_no_signature():
    def entry(port, **options):
        return planned(port, offered=services(**options))[0].ports[port.port_id].entry

    own = entry(a_port(0))
    assert entry(a_port(1, instance_id=INSTANCES[0])).token_keys == own.token_keys
    others = entry(a_port(1)), entry(a_port(0, project_id="q")), entry(a_port(0), secret="other")
    assert own.token_keys[0] not in " ".join([*own.signatures, *(each.token_keys[0] for each in others)])


def test_the_extension_never_lets_a_port_be_served_ahead_of_its_policy():
    strict = (("enabled", False),)
    answer, no_answer = Policies({"port"}, {"network": records.encode_policy(strict)}), Policies((), {})
    waiting = with_policies(FACTS, None, Policies({"another"}, {}), has_plugin=True)
    assert waiting.awaits_policy and with_policies(FACTS, waiting, no_answer, has_plugin=True).awaits_policy
    known = with_policies(FACTS, waiting, answer, has_plugin=True)
    assert known == with_policies(FACTS, known, no_answer, has_plugin=True) == replace(FACTS, network_policy=strict)
    assert with_policies(FACTS, known, Policies({"port"}, {}), has_plugin=True) == FACTS
    assert with_policies(FACTS, None, no_answer, has_plugin=False) == FACTS


def policies_of(*ports, **options):
    return [each.policy.policy for each in planned(*ports, offered=services(**options))[0].ports.values()]


@given(
    st.lists(st.tuples(KEYED, KEYED, st.booleans()), min_size=1, max_size=3),
    KEYED,
    st.sets(st.sampled_from(policy.KEYS)),
)
def test_no_nic_or_network_loosens_a_vms_policy(nics, host, enforced):
    def is_as_strict(ours, theirs, keys=policy.KEYS):
        return all(policy.looseness(k, getattr(ours, k)) <= policy.looseness(k, getattr(theirs, k)) for k in keys)

    ports = [
        a_port(n, instance_id=INSTANCES[0], network_policy=network, policy=own, network_is_foreign=is_foreign)
        for n, (network, own, is_foreign) in enumerate(nics)
    ]
    options, floor = {"policy": host, "enforced": tuple(enforced)}, policy.Policy(**dict(host))
    [whole] = set(policies_of(*ports, **options))
    assert is_as_strict(whole, floor, enforced)
    assert policies_of(ports[0], *(each.skipped("down") for each in ports[1:]), **options) == [whole]
    for port, (_, own, is_foreign) in zip(ports, nics, strict=True):
        [alone] = policies_of(port, **options)
        assert is_as_strict(whole, alone)
        assert not is_foreign or is_as_strict(alone, floor, set(policy.KEYS) - dict(own).keys())


def test_a_subport_borrows_the_policy_with_the_identity_and_another_project_has_no_say():
    parent, loose = a_port(0, policy=(("hop_limit", 1),)), (("hop_limit", 0), ("tokens", "required"))
    subport = a_port(1, instance_id=None, interface=None, parent_port_id="port0", policy=loose)
    pretender = a_port(2, instance_id=INSTANCES[0], project_id="q", policy=(("enabled", False),))
    own, borrowed, _ = policies_of(parent, subport, pretender, subports_inherit=True)
    assert (own, borrowed) == (policy.Policy(hop_limit=1), policy.Policy(hop_limit=1, tokens="required"))


class Host:
    """Each NIC is a port's number, its interface's row, and changes to the port."""

    def __init__(self, folder, monkeypatch):
        self.directory, self.now, self.processes = StateDirectory(folder), 0, {}
        self.directory.create()
        self.local, self.settings = SimpleNamespace(rows={"Port": {}}), services(audit=True).settings
        monkeypatch.setattr("doorstep.common.contracts.lease.now", lambda: self.now - 1)
        monkeypatch.setattr("doorstep.hypervisor.qemu.processes", lambda: self.processes)
        self.restart()

    def restart(self):
        self.memory = Memory(self.directory, self.local)

    def at(self, now, *nics, skipped=(), index=1, carried=None):
        self.now = now
        taps = {f"tap{n}": Interface(f"tap{n}", "br-int", n + 1, row, row, index=index) for n, row, _ in nics}
        ports = {f"port{n}": a_port(n, **{"instance_id": INSTANCES[0]} | changes) for n, _, changes in nics}
        ports |= {name: ports[name].skipped("down") for name in skipped}
        remembered = self.memory.follow(Snapshot(ports, carried=carried or {}), Switch({}, {}, taps, {}), self.settings)
        self.memory.save_secret()
        rows = {taps[name].port_uuid: record for name, record in remembered.records.items() if name in taps}
        self.local.rows["Port"] = {key: {"external_ids": {records.BOOT_KEY: each}} for key, each in rows.items()}
        return [remembered.boots.get(each.nic.vm) for each in ports.values()]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_only_a_new_plug_of_the_whole_vm_opens_a_window(host):
    first, second = (0, 100, {}), (1, 101, {})
    assert host.at(10, first, skipped=["port0"]) == [10]
    assert host.at(20, first, second) == [10, 10]
    assert host.at(30, second, (2, 102, {"project_id": "another"})) == [10, 30]
    assert host.at(40, second, skipped=["port1"]) == host.at(50, second, index=0) == [10]
    (host.directory.path / paths.GUARDS_MEMORY).unlink()
    host.restart()
    assert host.at(60, second, (0, 103, {})) == [10, 10]
    assert host.at(70, (0, 104, {}), (1, 105, {})) == [70, 70]
    assert host.at(75, (0, 104, {}), (1, 105, {}), index=2) == [75, 75]
    assert host.at(80, (0, 104, {"instance_id": INSTANCES[1]}), index=2) == [80]


def test_a_vm_that_arrives_keeps_the_window_that_it_had(host):
    arriving = {"arriving": True}
    assert host.at(10, (0, 100, {}), (1, 101, arriving), skipped=["port1"]) == [LONG_AGO, LONG_AGO]
    # libvirt replaces the row that Nova made.
    assert host.at(20, (0, 102, arriving)) == host.at(30, (0, 102, {})) == [LONG_AGO]
    [carried] = host.at(130, (0, 102, {}), carried={"port0": int(time.time()) - 100})
    assert 10 < carried < 30
    assert host.at(140, (0, 103, {})) == [140]


def test_the_process_of_a_vm_outranks_its_plugs(host):
    host.processes = {INSTANCES[0]: Process(5, False)}
    assert host.at(1000, (0, 100, {})) == host.at(2000, (1, 101, {})) == [5]
    for resume in (2, 3):
        host.processes = {INSTANCES[0]: Process(1000 * resume, True)}
        assert host.at(1000 * resume + 1, (1, 101, {}), index=resume) == [5]


def test_only_roots_and_libvirts_processes_count_as_vms(tmp_path):
    (program := tmp_path / "qemu-system").symlink_to("/bin/sh")
    words = "-c", "echo; read line", "-uuid"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([program, *words, INSTANCES[0], "-incoming"], **pipes) as real,
        subprocess.Popen(
            ["/bin/sh", "-c", "echo qemu >/proc/self/comm; echo; read line", "-uuid", INSTANCES[1]], user=65534, **pipes
        ) as false,
    ):
        assert real.stdout.read(1) and false.stdout.read(1)
        found = qemu.processes()
    assert (found[INSTANCES[0]].is_restored, INSTANCES[1] in found) == (True, False)
    assert 0 < found[INSTANCES[0]].started_at <= lease.now() + 1


def test_the_hosts_key_outlasts_its_reboot_and_windows_do_not(host, tmp_path, monkeypatch):
    def secret():
        return host.memory.follow(Snapshot(), Switch({}, {}, {}, {}), host.settings).token_secret

    host.at(10, (0, 100, {}))
    first = secret()
    (tmp_path / "boot_id").write_text("later")
    monkeypatch.setattr("doorstep.agent.sources.memory._HOST_BOOT", tmp_path / "boot_id")
    host.restart()
    assert (host.at(20, (0, 100, {})), secret()) == ([20], first)
    host.directory.write(paths.GUARDS_MEMORY, b"\xff{")
    host.restart()
    assert host.at(30, (0, 100, {})) == [20] and secret() not in ("", first)


def test_windows_that_a_release_kept_in_its_file_move_to_the_rows(host):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    boots = {"port0": ["tap0", "64", f"p {INSTANCES[0]}", int(time.time()) - 1000]}
    saved = {"host_boot": boot_id, "token_secret": "kept", "boots": boots}
    host.directory.write(paths.GUARDS_MEMORY, json.dumps(saved).encode())
    host.restart()
    [stored] = host.at(10, (0, 100, {}))
    assert -1100 < stored < -1000
    (host.directory.path / paths.GUARDS_MEMORY).unlink()
    host.restart()
    assert host.at(20, (0, 100, {})) == [stored]
