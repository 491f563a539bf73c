"""Policies as they are written, stored and passed on, and boot windows."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorstep.agent.sources.memory import Memory
from doorstep.common.config.loader import ConfigSource
from doorstep.common.contracts import paths, records
from doorstep.common.contracts.guards import PortPolicy
from doorstep.common.contracts.records import PortFacts
from doorstep.common.errors import InputError
from doorstep.common.model import policy
from doorstep.common.model.switch import Interface, Switch
from doorstep.hypervisor.haproxy_master import map_lines
from doorstep.hypervisor.state import StateDirectory
from doorstep.neutron.l2.policies import Policies, with_policies
from tests.unit.support import INSTANCES, a_port, planned, services

FACTS = PortFacts("port", "project", "network", "fa:16:3e:00:00:01", ("10.0.0.5/24",))
WORDS = st.sampled_from(("true", " No ", "1", "64", "65", "boot", "after-boot", "REQUIRED", "1|x", "\u0661"))
VALUES = st.one_of(WORDS, st.none(), st.booleans(), st.integers(-1, 70), st.floats(), st.text(), st.lists(WORDS))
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


class Host:
    """Each NIC is a port's number, its interface's row, and changes to the port."""

    def __init__(self, folder, monkeypatch):
        self.directory, self.now = StateDirectory(folder), 0
        self.directory.create()
        self.local = SimpleNamespace(rows={"Port": {}})
        self.restart()
        monkeypatch.setattr("doorstep.agent.sources.memory.time.time", lambda: self.now - 1)

    def restart(self):
        self.memory = Memory(self.directory, self.local)

    def at(self, now, *nics, skipped=()):
        self.now = now
        taps = {f"tap{n}": Interface(f"tap{n}", "br-int", n + 1, row, row) for n, row, _ in nics}
        usual = {"instance_id": INSTANCES[0]}
        ports = {f"port{n}": a_port(n, tap=f"tap{n}", tap_row=row, **usual | changes) for n, row, changes in nics}
        ports |= {name: ports[name].skipped("down") for name in skipped}
        remembered = self.memory.follow(ports, Switch({}, {}, taps, {}))
        self.memory.save_secret()
        rows = {taps[name].port_uuid: record for name, record in remembered.records.items() if name in taps}
        self.local.rows["Port"] = {key: {"external_ids": {records.BOOT_KEY: each}} for key, each in rows.items()}
        return [remembered.boots.get(name) for name in ports]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_only_a_new_plug_of_the_whole_vm_opens_a_window(host):
    first, second = (0, 100, {}), (1, 101, {})
    assert host.at(10, first) == [10]
    assert host.at(20, first, second) == [10, 10]
    assert host.at(30, second, (2, 102, {"project_id": "another"})) == [10, 30]
    assert host.at(40, second, skipped=["port1"]) == host.at(50, second) == [10]
    (host.directory.path / paths.GUARDS_MEMORY).unlink()
    host.restart()
    assert host.at(60, second, (0, 103, {})) == [10, 10]
    assert host.at(70, (0, 104, {}), (1, 105, {})) == [70, 70]
    assert host.at(80, (0, 104, {"instance_id": INSTANCES[1]})) == [80]


def test_a_vm_that_arrives_has_no_window_until_it_boots(host):
    arriving = {"arriving": True}
    assert host.at(10, (0, 100, {}), (1, 101, arriving)) == [0, 0]
    # libvirt replaces the row that Nova made.
    assert host.at(20, (0, 102, arriving)) == host.at(30, (0, 102, {})) == [0]
    assert host.at(40, (0, 103, {})) == [40]
    assert [PortPolicy(booted_at=each).window_end for each in (0, 40, None)] == [0, 940, None]


def test_the_hosts_key_outlasts_its_reboot_and_windows_do_not(host, tmp_path, monkeypatch):
    def secret():
        return host.memory.follow({}, Switch({}, {}, {}, {})).token_secret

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
    boots = {"port0": ["tap0", "64", f"p {INSTANCES[0]}", 7]}
    saved = {"host_boot": boot_id, "token_secret": "kept", "boots": boots}
    host.directory.write(paths.GUARDS_MEMORY, json.dumps(saved).encode())
    host.restart()
    assert host.at(10, (0, 100, {})) == [7]
    (host.directory.path / paths.GUARDS_MEMORY).unlink()
    host.restart()
    assert host.at(20, (0, 100, {})) == [7]
