"""The issuer's keys, verdicts and files."""

import asyncio
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.options import ISSUER_OPTIONS
from doorstep.common.errors import InputError
from doorstep.issuer import keys, verdicts
from doorstep.issuer.cloud import Cloud, port_objection, server_objection
from doorstep.issuer.keys import DAY, KEPT_SECONDS, Keys
from doorstep.issuer.placement import Placement
from doorstep.issuer.settings import issuer_settings
from doorstep.issuer.verdicts import Claim, UnavailableError, Verdicts

CLAIM = Claim(frozenset({"hv1", "hv1.example"}), "port", "vm", "project", "network")
PORT = {"binding:host_id": "HV1.example", "binding:profile": {}, "device_owner": "compute:nova", "device_id": "VM"}
PORT |= {"project_id": "project", "network_id": "network"}
SERVER = {"tenant_id": "project", "OS-EXT-SRV-ATTR:host": "hv1", "OS-EXT-STS:task_state": None}
ISSUER = "[issuer]\nurl = https://id.example:8443/\ncertificate = /a\nhosts_ca = /b\n"


def source(tmp_path, content):
    (tmp_path / "file.conf").write_text(content)
    return ConfigSource([tmp_path / "file.conf"])


@pytest.mark.parametrize(
    ("changes", "is_true"),
    [
        ({}, True),
        ({"binding:host_id": "hv2", "binding:profile": {"migrating_to": "hv1"}}, True),
        ({"binding:profile": None}, True),
        ({"binding:host_id": "hv1.other"}, False),
        ({"binding:host_id": None, "binding:profile": {"migrating_to": ["hv1"]}}, False),
        ({"device_owner": "trunk:subport"}, False),
        *(({key: "another"}, False) for key in ("device_id", "project_id", "network_id")),
    ],
)
def test_a_port_must_be_a_vms_own_and_bound_or_moving_to_the_host(changes, is_true):
    assert (port_objection(CLAIM, PORT | changes) is None) == is_true


@pytest.mark.parametrize(
    ("changes", "is_true"),
    [
        ({}, True),
        ({"OS-EXT-SRV-ATTR:host": "hv2", "OS-EXT-STS:task_state": "migrating"}, False),
        ({"status": "SOFT_DELETED"}, False),
        ({"OS-EXT-SRV-ATTR:host": "hv2", "OS-EXT-STS:task_state": "rebooting"}, False),
        ({"OS-EXT-SRV-ATTR:host": "hv2"}, False),
        ({"OS-EXT-SRV-ATTR:host": None}, False),
        ({"tenant_id": "another", "OS-EXT-STS:task_state": "migrating"}, False),
    ],
)
def test_a_server_must_be_of_the_project_and_on_the_host(changes, is_true):
    assert (server_objection(CLAIM, SERVER | changes) is None) == is_true


@pytest.mark.parametrize(
    ("to", "status", "is_true"), [("hv1", "running", True), ("hv3", "running", False), ("hv1", "completed", False)]
)
def test_a_server_that_is_moving_must_be_moving_to_the_host(to, status, is_true):
    moves = [{"dest_compute": to, "status": status}]
    assert (server_objection(CLAIM, SERVER | {"OS-EXT-SRV-ATTR:host": "hv2"}, moves) is None) == is_true


def test_another_form_of_the_hosts_name_is_named():
    assert "calls this host hv1.other" in port_objection(CLAIM, PORT | {"binding:host_id": "hv1.other"})
    assert "hv10" not in port_objection(CLAIM, PORT | {"binding:host_id": "hv10"})


def test_a_round_under_a_fast_clock_does_not_stop_rotation(tmp_path):
    now = time.time()
    own = Keys(tmp_path, now)
    own.rotate_if_due(now + 3650 * DAY, 30)
    own.rotate_if_due(now + 29 * DAY, 30)
    own.follow(now + 32 * DAY)
    assert now < own.signer(now + 32 * DAY).starts < now + 32 * DAY


@given(st.integers(10**9, 2 * 10**9), st.integers(1, 40), st.lists(st.integers(600, 20 * DAY), min_size=1, max_size=60))
def test_a_key_is_published_a_day_before_it_signs_and_until_its_tokens_have_lapsed(now, days, pauses):
    starts = [now]
    for pause in pauses:
        now += pause
        if due := keys.next_start(starts[-1], now, days):
            assert due - now >= DAY and due // DAY - starts[-1] // DAY >= days
            starts.append(due)
        published = keys.in_use(starts, now)
        signers = {max(each for each in starts if each <= max(at, starts[0])) for at in (now, now - KEPT_SECONDS)}
        assert signers <= set(published) and starts[-1] in published and len(published) <= 3
        assert starts[-1] + (days + 1) * DAY > now


def test_issuers_that_share_a_folder_agree_on_each_key_and_outlive_damage_to_it(tmp_path):
    now = time.time()
    both = [Keys(tmp_path, now) for _ in range(2)]
    first = both[0].signer(now).public

    def at(later, days=30):
        for each in both:
            each.rotate_if_due(now + later, days)
            each.follow(now + later)
        [(count, key_id)] = {(len(each.published), each.signer(now + later).public["kid"]) for each in both}
        return count, key_id == first["kid"]

    assert [at(27 * DAY), at(29 * DAY, days=0), at(29 * DAY), at(32 * DAY)] == [
        (1, True),
        (1, True),
        (2, True),
        (1, False),
    ]
    assert sorted(first) == ["alg", "e", "kid", "kty", "n", "use"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    for name, cause in (("21000101T000000Z.pem", "no unencrypted private key"), ("new.pem", "a key's name")):
        (tmp_path / name).write_text("nonsense")
        with pytest.raises(InputError, match=cause):
            both[0].follow(now + 32 * DAY)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    with pytest.raises(InputError, match="has no key"):
        at(32 * DAY)
    assert both[0].signer(now + 32 * DAY).sign({"sub": "x"})


def test_a_verdict_is_shared_and_kept_and_a_fault_is_not(monkeypatch):
    asked, answers = [], {"vm": None, "false": "no"}

    def judge(claim):
        asked.append(claim.instance_id)
        if claim.instance_id not in answers:
            raise UnavailableError
        return answers[claim.instance_id]

    async def ask_twice(kept):
        claims = [replace(CLAIM, instance_id=name) for name in ("vm", "vm", "false", "fault")]
        for _ in range(2):
            found = await asyncio.gather(*map(kept.objection, claims), return_exceptions=True)
            assert found[:3] == [None, None, "no"] and isinstance(found[3], UnavailableError)

    monkeypatch.setattr(verdicts, "REFUSED_SECONDS", 0)
    asyncio.run(ask_twice(Verdicts(judge)))
    assert sorted(asked) == ["false", "false", "fault", "fault", "vm"]


def test_a_host_whose_look_ups_hang_holds_up_no_other():
    released = threading.Event()

    async def scene(kept):
        flood = [asyncio.ensure_future(kept.objection(replace(CLAIM, port_id=str(n)))) for n in range(100)]
        await asyncio.sleep(0)
        assert await kept.objection(replace(CLAIM, hosts=frozenset({"hv2"}))) is None
        assert not any(each.done() for each in flood)
        released.set()
        await asyncio.gather(*flood)

    asyncio.run(scene(Verdicts(lambda claim: None if "hv2" in claim.hosts or released.wait(60) else "late")))


def test_a_placement_file_works_as_people_save_it(tmp_path):
    (file := tmp_path / "placement.toml").write_bytes(
        '[Instances." vm "]\r\nHOST = " HV1.Example. "\r\nProject-ID = "project"\r\n'.encode("utf-8-sig")
    )
    assert Placement(file)(CLAIM) is None
    for change in ({"hosts": frozenset({"hv2"})}, {"instance_id": "other"}, {"project_id": "other"}):
        assert "the placement file" in Placement(file)(replace(CLAIM, **change))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "missing required field `instances`"),
        ("instances = 1", "Expected `object`, got `int`"),
        ('[instances.vm]\nhost = "hv1"', "instance vm: .*missing required field `project_id`"),
        ('[instances.vm]\nhots = "hv1"\nproject_id = "p"', "unknown field `hots`"),
        ('[instances.vm]\nhost = 1\nproject_id = "p"', "Expected `str`, got `int` - at `..host`"),
        ('[instances.vm]\nhost = "hv1"\nproject_id = "p:instance:x"', "project_id 'p:instance:x'"),
        ("#" * 2**22 + "\n", "larger than 4 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_placement_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "placement.toml").write_text(content)
    with pytest.raises(InputError, match=f"placement.toml: .*{cause}"):
        Placement(tmp_path / "placement.toml")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("url = http://id.example", "must be https://NAME"),
        ("url = https://192.0.2.1", "with a DNS name"),
        ("url = https://id.example/path", "must be https://NAME"),
        ("denied_host = hv1", "did you mean 'denied_hosts'"),
        ("denied_hosts = *.example", "neither an IP address nor a DNS name"),
        ("", r"set auth_type in \[neutron\]"),
        ("[neutron]\nauth_type = nonsense", r"\[neutron\]: .*nonsense"),
        ("[neutron]\nauth_type = password", r"\[neutron\]: .*auth_url"),
        ("[neutron]\nauth_type = password\nauth_url = x\npassword = a$bc", r"write \$\$"),
    ],
)
def test_a_bad_option_of_the_issuer_is_refused_with_its_cause(tmp_path, more, cause):
    assert issuer_settings(source(tmp_path, ISSUER).read(ISSUER_OPTIONS)).url == "https://id.example:8443"
    with pytest.raises(InputError, match=cause):
        read = source(tmp_path, ISSUER + more).read(ISSUER_OPTIONS)
        issuer_settings(read)
        Cloud(read)


def test_a_hosts_key_may_not_be_where_the_channels_api_can_read_it(tmp_path):
    def load(certificate):
        options = f"[doorstep]\nsecrets_dir = {tmp_path}/secrets\n[identity]\nissuer = HTTPS://Id.Example\n"
        return source(tmp_path, f"{options}host_certificate = {tmp_path}/{certificate}\n").load().issuer

    (tmp_path / "secrets").mkdir()
    (tmp_path / "link.pem").symlink_to("secrets/host.pem")
    (tmp_path / "secrets/out.pem").symlink_to("../host.pem")
    assert str(load("secrets-not/host.pem").endpoint) == "id.example:443"
    for certificate in ("secrets/host.pem", "other/../secrets/host.pem", "link.pem", "secrets/out.pem"):
        with pytest.raises(InputError, match="must not be in"):
            load(certificate)
