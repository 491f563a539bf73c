"""What HAProxy's configuration and maps say."""

from dataclasses import replace

from doorstep.agent.snapshot import Trunk
from doorstep.common.config.settings import Rate
from doorstep.common.contracts.identity import MapEntry, Route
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
    lines = section("frontend metadata")
    added = [line.split(maxsplit=2)[2] for line in lines[place(lines, "del-header") :] if "add-header" in line]
    assert added == [
        "X-Instance-ID %[var(txn.guest),field(3,|)]",
        "X-Tenant-ID %[var(txn.guest),field(4,|)]",
        "X-Instance-ID-Signature %[var(txn.guest),field(5,|)]",
        "X-Forwarded-For %[var(sess.address)]",
    ]
    assert place(lines, "tarpit status 503") < place(lines, "del-header")


def test_the_map_has_each_field_where_the_configuration_reads_it():
    plan, _ = planned(a_port())
    [value] = [value for slot, value in plan.guests_map.items() if slot.startswith("240.0.")]
    signature = "087ba611beddb623bfa7ea25494b5faeee1c311cf73220413cc3f65056a69332"
    assert value.split("|")[1:15] == [
        *("direct", INSTANCES[0], "p", signature, "10.0.0.5", "net0", "port0"),
        f"{INSTANCES[0]},p,port0",
        INSTANCES[0],
        plan.ports["port0"].entry.share,
        *("", "", str(2**40), "0"),
    ]
    assert MapEntry.decode(value).encode() == value


def test_all_of_a_vms_ports_take_the_responders_route_when_one_has_a_trunk():
    parent, sibling = a_port(0, trunk=Trunk("t", ())), a_port(1, instance_id=INSTANCES[0])
    claimant = a_port(2, instance_id=INSTANCES[0], vouched=False)
    entries = map(
        MapEntry.decode, planned(parent, sibling, claimant, a_port(3, instance_id=None))[0].guests_map.values()
    )
    routes = {each.port_id: each.route for each in entries}
    assert list(routes.values()) == [Route.WITH_TRUNKS, Route.WITH_TRUNKS, Route.DIRECT, Route.NO_INSTANCE]


def test_a_request_over_a_limit_is_delayed_before_it_is_refused():
    lines = section("frontend metadata", limits=replace(SETTINGS.limits, rates=(Rate(7, 1), Rate(9, 10))))
    assert {"acl over_limit sc0_gpc0_rate ge 7", "acl over_limit sc0_gpc1_rate ge 9"} <= set(lines)
    assert place(lines, "lua.delay") < place(lines, "Retry-After 1 if over_limit") < place(lines, "sc-inc-gpc0(0)")


def test_only_a_get_is_ever_sent_to_nova_again():
    assert "http-request disable-l7-retry unless METH_GET" in section("backend nova")
    assert section("backend nova", metadata_dir="/instances") == []


def test_a_channel_rejects_a_guest_without_a_grant_and_keeps_a_secret_as_text():
    listener = a_listener(protocol="http", headers={"X-Key": "{secret:key} {port_id}"}, secrets={"key": b"a %[b]#'"})
    lines = section("listen http_7_file_one", listener)
    assert "tcp-request session reject unless { var(sess.guest) -m found } open" in lines
    assert r"http-request set-header X-Key a\x20%%\x5bb\x5d\x23\x27\x20%[var(sess.guest),field(8,|)]" in lines
