"""The channels API, its policy and its tables, on a real Neutron server and MariaDB."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.openstack.rest import ApiError
from lab.openstack.venvs import NEUTRON
from lab.system import run
from tests.openstack.cloud import CHANNEL, OPEN

PUBLIC_FIELDS = {"id", "name", "description", "protocol", "port", "shared", "is_default"}
PUBLIC_FIELDS |= {"names", "last_port", "mandatory", "announce", "direction", "callers"}


@pytest.fixture
def cloud(ovn_cloud):
    return ovn_cloud


@pytest.fixture
def tenant(cloud):
    return cloud.neutron.client()


def refusal(action, *arguments, **fields):
    with pytest.raises(ApiError) as caught:
        action(*arguments, **fields)
    return caught.value


def test_a_channel_is_created_changed_and_deleted(cloud):
    created = cloud.channel(
        protocol="HTTP",
        backends=["Metrics.Example:9091", "[2001:DB8::7]:80"],
        headers={"X-Scope-OrgID": "{project_id}"},
        description="Größe 🚪",
        idle_timeout=60,
    )
    assert created["protocol"] == "http"
    assert created["backends"] == ["metrics.example:9091", "[2001:db8::7]:80"]
    assert cloud.admin.show(CHANNEL, created["id"]) == created
    assert created["description"] == "Größe 🚪"

    changed = cloud.admin.update(CHANNEL, created["id"], name="renamed", idle_timeout=None)
    assert changed == created | {"name": "renamed", "idle_timeout": None}

    cloud.admin.delete(CHANNEL, created["id"])
    assert refusal(cloud.admin.show, CHANNEL, created["id"]).status == 404


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"port": 80}, "reserved for metadata"),
        ({"port": True}, "whole number"),
        ({"protocol": "sctp"}, "http, tcp, udp or dns"),
        ({"names": ["a b"]}, "not a DNS name"),
        ({"name": "a;b"}, "name"),
        ({"name": None}, "name"),
        ({"backends": []}, "at least one backend"),
        ({"backends": None}, "is required"),
        ({"backends": "192.0.2.7:80"}, "must be a list"),
        ({"backends": [{"host": "a"}]}, "must be a string"),
        ({"headers": {"X-A": "b"}}, "applies to http"),
        ({"protocol": "http", "headers": {"X-A": "{nope}"}}, "unknown placeholder"),
        ({"protocol": "http", "signing_key": "../../etc/shadow"}, "secrets_dir"),
        ({"projects": ["*"]}, "shared"),
        ({"projects": "abc"}, "must be a list"),
        ({"shared": "perhaps"}, "boolean"),
        ({"networks": ["*"]}, "Unrecognized"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(cloud, fields, named):
    channel = cloud.channel()
    before = cloud.admin.list(CHANNEL)
    for error in (
        refusal(cloud.channel, **fields),
        refusal(cloud.admin.update, CHANNEL, channel["id"], description="changed", **fields),
    ):
        assert error.status == 400
        assert named in error.message
    assert cloud.admin.list(CHANNEL) == before


def test_a_name_is_taken_once_and_a_port_once_on_each_network(cloud, tenant):
    offered = {"projects": [tenant.project_id]}
    first, apart = cloud.channel(**offered), cloud.channel(**offered)
    assert refusal(cloud.channel, name=first["name"]).status == 409
    rival = cloud.channel(port=first["port"], **offered)
    named = cloud.channel(port=first["port"], names=["A.example"], **offered)
    assert named["names"] == ["a.example"]
    network = tenant.network(**{OPEN: [first["id"], named["id"], apart["id"]]})
    as_text = tenant.network(**{OPEN: f"{rival['id']}, {named['id']}"})
    assert as_text[OPEN] == sorted([rival["id"], named["id"]])
    tenant.update("network", as_text["id"], **{OPEN: rival["id"]})
    for error, other in (
        (refusal(tenant.update, "network", network["id"], **{OPEN: [first["id"], rival["id"]]}), rival),
        (refusal(cloud.admin.update, CHANNEL, apart["id"], port=first["port"]), apart),
        (refusal(cloud.admin.update, CHANNEL, named["id"], names=None), named),
        (refusal(cloud.admin.update, CHANNEL, rival["id"], mandatory=True), rival),
    ):
        assert (error.status, first["name"] in error.message, other["name"] in error.message) == (409, True, True)
    assert len(tenant.show("network", network["id"])[OPEN]) == 3


def test_of_simultaneous_claims_to_a_projects_port_one_wins(cloud, tenant):
    def claim(port):
        try:
            return cloud.channel(port=port, mandatory=True, projects=[tenant.project_id]) and 201
        except ApiError as error:
            return error.status

    with ThreadPoolExecutor(4) as pool:
        for port in range(1995, 2000):
            assert sorted(pool.map(claim, [port] * 4)) == [201, 409, 409, 409]


@pytest.mark.parametrize("target", ["head", "--expand", "--contract"])
def test_the_migrations_take_the_words_of_deployment_tools(cloud, target):
    cloud.neutron.manage("--subproject", "doorstep", "upgrade", target)
    assert ["doorstep_expand_0003"] in cloud.neutron.database.sql("SELECT * FROM alembic_version_doorstep")


def test_an_inbound_channel_needs_its_owners_word_and_lists_only_that_owners_vms(cloud, tenant):
    inbound = {"direction": "in", "callers": ["Prometheus.example"], "backends": None, "projects": [tenant.project_id]}
    for wrong in ({"mandatory": True}, {"is_default": True}, {"callers": None}, {"backends": ["a:1"]}):
        assert refusal(cloud.channel, **inbound | wrong).status == 400
    channel, outbound = cloud.channel(**inbound), cloud.channel(projects=[tenant.project_id])
    network = tenant.network("10.0.0.0/24", **{OPEN: [channel["id"], outbound["id"]]})
    assert refusal(cloud.admin.update, CHANNEL, channel["id"], port=22).status == 409
    assert refusal(cloud.admin.update, CHANNEL, outbound["id"], **inbound).status == 409
    vm = {"network_id": network["id"], "device_owner": "compute:nova", "device_id": "vm", "binding:host_id": "hv1"}
    own, _ = (cloud.admin.create("port", project_id=each, **vm) for each in (tenant.project_id, "another"))
    for host in ("hv1", "hv2"):
        cloud.admin.update("port", own["id"], **{"binding:host_id": host})
        [target] = json.loads(
            cloud.neutron.openstack(cloud.admin, "network", "channel", "targets", channel["name"]).stdout
        )
        assert (target["targets"], target["labels"]["port"]) == ([f"{host}:9471"], own["id"])


def test_a_mandatory_channel_is_open_on_old_and_new_networks_of_its_projects(cloud, tenant):
    def opened(client, network):
        return client.show("network", network["id"])[OPEN]

    old, stranger = tenant.network(name="old"), cloud.neutron.client()
    theirs = stranger.network()
    words = "create", "wide", "--protocol", "tcp", "--port", "443", "--backend", "192.0.2.7:443", "--mandatory"
    names = "--serve-name", "a.example", "--serve-name", "*.b.example", "--project", tenant.project_id
    cloud.neutron.openstack(cloud.admin, "network", "channel", *words, *names)
    [channel] = tenant.list(CHANNEL, name="wide")
    assert channel["names"] == ["a.example", "*.b.example"]
    tenant.update("network", old["id"], **{OPEN: []})
    assert opened(tenant, old) == opened(tenant, tenant.network(**{OPEN: []})) == [channel["id"]]
    assert opened(stranger, theirs) == []
    with pytest.raises(RuntimeError, match="is mandatory"):
        cloud.neutron.openstack(tenant, "network", "channel", "disable", "wide", "--network", "old")
    cloud.admin.update(CHANNEL, channel["id"], projects=[])
    assert opened(tenant, old) == []


def test_listing_filters_sorts_and_pages(cloud, tenant):
    offered = {"protocol": "udp", "projects": [tenant.project_id]}
    ports = [cloud.channel(**offered)["port"] for _ in range(3)]
    hidden = cloud.channel(protocol="udp")

    def listed(**query):
        return tenant.list(CHANNEL, protocol="udp", shared=False, sort_key="port", sort_dir="desc", **query)

    first = listed(limit=2)
    rest = listed(limit=2, marker=first[-1]["id"])
    assert [channel["port"] for channel in first + rest] == ports[::-1]
    assert listed(limit=2, marker=rest[0]["id"], page_reverse=True) == first
    assert listed(port=ports[0], fields="port") == [{"port": ports[0]}]
    assert listed(id=hidden["id"]) == []
    assert refusal(listed, limit=2, marker=hidden["id"]).status == 404
    assert refusal(listed, backends="192.0.2.7:80").status == 400
    assert refusal(tenant.list, CHANNEL, sort_key="backends", sort_dir="asc").status == 400


@pytest.mark.parametrize("roles", [("member", "reader"), ("reader",)])
def test_a_tenant_sees_its_offers_without_their_settings_and_changes_none(cloud, roles):
    tenant = cloud.neutron.client(roles=roles)
    settings = {"protocol": "http", "headers": {"X-Key": "{secret:key}"}}
    offered, shared = cloud.channel(projects=[tenant.project_id], **settings), cloud.channel(shared=True)
    hidden = cloud.channel(projects=[uuid.uuid4().hex])

    listed = {channel["id"]: channel for channel in tenant.list(CHANNEL)}
    assert {offered["id"], shared["id"]} <= listed.keys()
    assert hidden["id"] not in listed
    assert listed[offered["id"]].keys() == tenant.show(CHANNEL, offered["id"]).keys() == PUBLIC_FIELDS
    assert tenant.list(CHANNEL, id=offered["id"], fields=["name", "backends"]) == [{"name": offered["name"]}]

    new = {"name": "mine", "protocol": "tcp", "port": 22, "backends": ["192.0.2.7:22"]}
    assert refusal(tenant.create, CHANNEL, **new).status == 403
    for channel, status in ((offered, 403), (hidden, 404)):
        assert refusal(tenant.update, CHANNEL, channel["id"], shared=True).status == status
        assert refusal(tenant.delete, CHANNEL, channel["id"]).status == status
    assert refusal(tenant.show, CHANNEL, hidden["id"]).status == 404


def test_only_a_networks_owner_opens_channels(cloud, tenant):
    wanted = {OPEN: [cloud.channel(shared=True)["id"]]}
    network = tenant.network()
    reader, stranger = cloud.neutron.client(tenant.project_id, ["reader"]), cloud.neutron.client()
    assert refusal(reader.update, "network", network["id"], **wanted).status == 403
    assert refusal(stranger.update, "network", network["id"], **wanted).status == 404
    cloud.admin.update("network", network["id"], shared=True)
    assert refusal(stranger.update, "network", network["id"], **wanted).status == 403

    for value in (wanted[OPEN], []):
        before = tenant.show("network", network["id"])
        updated = tenant.update("network", network["id"], **{OPEN: value})
        assert updated[OPEN] == reader.show("network", network["id"])[OPEN] == value
        assert updated["revision_number"] > before["revision_number"]
        assert updated["revision_number"] == tenant.show("network", network["id"])["revision_number"]


def test_a_refused_channel_leaves_the_network_as_it_was(cloud, tenant):
    good, hidden = cloud.channel(shared=True)["id"], cloud.channel()["id"]
    network = tenant.network(name="before")
    for client, bad, status in (
        (tenant, hidden, 404),
        (tenant, str(uuid.uuid4()), 404),
        (tenant, "licence", 400),
        (cloud.admin, hidden, 409),
    ):
        fields = {"name": "after", OPEN: [good, bad]}
        assert refusal(client.update, "network", network["id"], **fields).status == status
        assert refusal(client.create, "network", project_id=tenant.project_id, **fields).status == status
    assert tenant.list("network", project_id=tenant.project_id) == [network]


def test_withdrawing_an_offer_closes_that_projects_networks_only(cloud, tenant):
    other = cloud.neutron.client()
    channel = cloud.channel(shared=True)
    lost, kept = (client.network(**{OPEN: [channel["id"]]}) for client in (tenant, other))
    error = refusal(cloud.admin.delete, CHANNEL, channel["id"])
    assert (error.status, "2 network" in error.message) == (409, True)

    cloud.admin.update(CHANNEL, channel["id"], shared=False, projects=[other.project_id])
    assert tenant.show("network", lost["id"])[OPEN] == []
    assert [each["id"] for each in cloud.admin.list("network", **{OPEN: channel["id"]})] == [kept["id"]]

    other.delete("network", kept["id"])
    cloud.admin.delete(CHANNEL, channel["id"])


def test_a_default_channel_opens_on_new_networks_that_do_not_choose(cloud, tenant):
    older = tenant.network()
    channel = cloud.channel(is_default=True, projects=[tenant.project_id])
    assert tenant.create("network")[OPEN] == [channel["id"]]
    assert tenant.create("network", **{OPEN: []})[OPEN] == []
    assert tenant.update("network", older["id"], name="renamed")[OPEN] == []
    assert cloud.neutron.client().create("network")[OPEN] == []


def test_listing_networks_reads_their_channels_in_one_query(cloud, tenant):
    channel = cloud.channel(shared=True)
    tenant.call("POST", "networks", {"networks": [{OPEN: [channel["id"]]} for _ in range(8)]})
    sql = cloud.neutron.database.sql
    sql("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = 1")
    networks = tenant.list("network", project_id=tenant.project_id)
    sql("SET GLOBAL general_log = 0")
    assert [network[OPEN] for network in networks] == [[channel["id"]]] * 8
    # Deliveries that are still under way read the table too, through a join.
    reads = "argument LIKE '%FROM doorstep_openings%' AND argument NOT LIKE '%doorstep_channels%'"
    assert sql(f"SELECT COUNT(*) FROM mysql.general_log WHERE {reads}") == [["1"]]


def test_the_migrations_build_the_tables_that_the_code_expects(cloud):
    cloud.neutron.manage("--subproject", "doorstep", "check_migration")
    compare = """
import sys, sqlalchemy
from alembic import autogenerate, migration
from neutron.db.migration.models import head
from doorstep.neutron.server import tables
only_ours = lambda item, name, kind, *_: kind != "table" or name.startswith("doorstep_")
with sqlalchemy.create_engine(sys.argv[1]).connect() as connection:
    context = migration.MigrationContext.configure(connection, opts={"include_object": only_ours})
    print(autogenerate.compare_metadata(context, tables.ChannelRow.metadata))
"""
    done = run(NEUTRON.program("python"), "-c", compare, cloud.neutron.database.url, env=NEUTRON.env)
    assert done.stdout == "[]\n"
