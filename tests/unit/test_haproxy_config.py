"""What HAProxy's configuration and maps say."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from doorstep.agent.snapshot import Trunk
from doorstep.common.config.settings import Issuer, Rate
from doorstep.common.contracts import lease, proxy
from doorstep.common.contracts.identity import MapEntry, Route
from doorstep.common.model.channels import Endpoint
from tests.unit.support import INSTANCES, SETTINGS, a_listener, a_port, planned, services


def section(header, *listeners, **options):
    text = planned(offered=services(*listeners, **options))[0].proxy.text
    return [line.strip() for line in text.partition(f"\n{header}\n")[2].partition("\n\n")[0].splitlines()]


def place(lines, words):
    [number] = [number for number, line in enumerate(lines) if words in line]
    return number


def test_the_configuration_names_no_port_and_no_grant():
    open_to = [services(a_listener(networks=[network])) for network in ("net0", "net1")]
    assert planned(a_port(0), offered=open_to[0])[0].proxy == planned(a_port(1), offered=open_to[1])[0].proxy


def test_the_worker_gives_up_root_and_listens_only_in_the_gateway():
    assert {"chroot jail", "uid 1", "gid 1"} <= set(section("global"))
    binds = [line for line in section("frontend metadata") if line.startswith("bind")]
    assert binds == ["bind 0.0.0.0:80 namespace namespace", "bind [::]:80 v6only namespace namespace"]


def test_a_guests_headers_are_dropped_before_its_identity_is_added():
    lines = section("backend nova")
    added = [line.split()[2:4] for line in lines[place(lines, "del-header") :] if "add-header" in line]
    assert added == [
        ["X-Instance-ID", "%[var(txn.guest),field(2,|)]"],
        ["X-Tenant-ID", "%[var(txn.guest),field(3,|)]"],
        ["X-Instance-ID-Signature", "%[var(txn.guest),field(4,|)]"],
        ["X-Forwarded-For", "%[var(sess.address)]"],
    ]


def test_the_frontend_is_short_and_has_no_cryptography_whatever_is_turned_on():
    limits = replace(SETTINGS.limits, rates=(Rate(7, 1), Rate(9, 10), Rate(20, 60)))
    lines = section("frontend metadata", limits=limits, access_log="/log")
    assert 20 < len(lines) <= 40 and not any("hmac" in line for line in lines)


def test_each_section_that_python_reads_is_there():
    issuer = Issuer(Endpoint("issuer.example", 443), None, Path("/host.pem"), 1)
    sections = re.findall(
        r"^(?:frontend|backend|listen) (\w+)", planned(offered=services(issuer=issuer))[0].proxy.text, re.M
    )
    names = proxy.METADATA, proxy.NOVA, proxy.RESPONDER, proxy.ISSUER, proxy.FROM_PROBES
    assert {*names, proxy.METADATA_TABLE, proxy.CHANNELS_TABLE, lease.TABLE} <= set(sections)


def test_the_map_has_each_field_where_the_configuration_reads_it():
    plan, _ = planned(a_port())
    [value] = [value for slot, value in plan.slots_map.items() if slot.startswith("240.0.")]
    signature = "087ba611beddb623bfa7ea25494b5faeee1c311cf73220413cc3f65056a69332"
    assert value.split("|") == [
        *("direct", INSTANCES[0], "p", signature, plan.ports["port0"].key, plan.ports["port0"].entry.share),
        *("10.0.0.5", "net0", "port0", f"{INSTANCES[0]},p,port0", INSTANCES[0], "net0/p"),
    ]
    assert MapEntry.decode(value).encode() == value


@pytest.mark.parametrize(
    ("port", "options"),
    [
        *((a_port(policy=(each,)), {}) for each in (("enabled", False), ("hop_limit", 1), ("tokens", "after_boot"))),
        (a_port(network_policy=(("user_data", "boot"),)), {}),
        (a_port(), {"policy": (("refuse_proxied", True),)}),
        (a_port(), {"audit": True}),
    ],
)
def test_a_guest_with_any_guard_never_takes_the_short_way(port, options):
    entries = planned(port, offered=services(**options))[0].slots_map.values()
    assert {MapEntry.decode(each).route for each in entries} == {Route.RESPONDER}


def test_all_of_a_vms_ports_take_the_responders_route_when_one_has_a_trunk():
    parent, sibling = a_port(0, trunk=Trunk("t", ())), a_port(1, instance_id=INSTANCES[0])
    claimant = a_port(2, instance_id=INSTANCES[0], vouched=False)
    entries = map(
        MapEntry.decode, planned(parent, sibling, claimant, a_port(3, instance_id=None))[0].slots_map.values()
    )
    routes = {each.port_id: each.route for each in entries}
    assert list(routes.values()) == [Route.WITH_TRUNKS, Route.WITH_TRUNKS, Route.DIRECT, Route.RESPONDER]


def test_a_request_over_a_limit_is_delayed_before_it_is_refused():
    lines = section("frontend metadata", limits=replace(SETTINGS.limits, rates=(Rate(7, 1), Rate(9, 10))))
    assert {"acl over_limit sc0_gpc0_rate ge 7", "acl over_limit sc0_gpc1_rate ge 9"} <= set(lines)
    assert place(lines, "lua.delay") < place(lines, "Retry-After 1 if over_limit") < place(lines, "sc-inc-gpc0(0)")


def test_a_host_with_a_folder_has_no_way_to_nova():
    assert section("backend nova", metadata_dir="/instances") == []


def test_a_channel_rejects_a_guest_without_a_grant_and_keeps_a_secret_as_text():
    listener = a_listener(protocol="http", headers={"X-Key": "{secret:key} {port_id}"}, secrets={"key": b"a %[b]#'"})
    lines = section("backend http_7_file_one", listener)
    assert "tcp-request content reject unless { src,map_ip(slots.map) -m found } open" in lines
    assert r"http-request set-header X-Key a\x20%%\x5bb\x5d\x23\x27\x20%[var(sess.guest),field(9,|)]" in lines
