"""Identity tokens, judged by real Neutron and Nova, and accepted by unmodified Vault and Keystone."""

import configparser
import json
import os
import sys

import jwt
import pytest

from lab.deployment import channels_toml
from lab.guest import Guest
from lab.issuer import Issuer, ask
from lab.openstack.venvs import NEUTRON
from lab.site import Lab
from lab.system import ip, run
from lab.whole_cloud.cloud import WholeCloud
from lab.whole_cloud.tenant import METADATA, Tenant, User
from lab.whole_cloud.verifiers import Vault, apache_before, forge_subject, recipe
from tests.whole_cloud import checks

POLL = f"""while :; do
    curl -s -m 20 -H 'Metadata: true' -w ' %{{http_code}}\\n' '{METADATA}{checks.IDENTITY}vault'; sleep 0.5
done >/run/tokens 2>&1 </dev/null & echo $!"""


@pytest.fixture(scope="module")
def cloud():
    options = configparser.ConfigParser()
    options.read_string(recipe("# keystone.conf"))
    with Lab() as lab:
        yield WholeCloud(lab, "ovn", keystone_sections={name: options[name] for name in options.sections()})


@pytest.fixture(scope="module")
def issuer(cloud):
    return checks.add_issuer(cloud)


@pytest.fixture(scope="module")
def red(cloud, issuer):
    return Tenant(cloud, "red").boot("red1", checks.user_data("red"))


@pytest.fixture(scope="module")
def blue(cloud, red):
    return Tenant(cloud, "blue").boot("blue1", checks.user_data("blue"))


@pytest.fixture(scope="module")
def vault(cloud, issuer, red, blue):
    vault = Vault(cloud.lab)
    vault.shell(recipe("vault auth", issuer))
    for server in (red, blue):
        vault.shell(recipe("vault policy", issuer, server.tenant.project_id))
        vault.shell(f"vault kv put secret/{server.tenant.project_id}/database password=of-{server.name}")
    channel = {"protocol": "tcp", "port": 8200, "backends": [vault.address], "networks": ["*"]}
    (file := cloud.lab.directory / "channels.toml").write_text(channels_toml({"vault": channel}))
    for doorstep in cloud.doorsteps.values():
        doorstep.configure(channels_file=file)
        cloud.wait_until(lambda each=doorstep: each.report()["channels"] and each.report()["in_sync"], "the channel")
    return vault


def in_vault(server, path, *options):
    return json.loads(server.ssh(f"curl -sS -m 120 {' '.join(options)} {METADATA}:8200/v1/{path}").stdout)


def log_in(server, project_id, audience="vault"):
    request = json.dumps({"role": project_id, "jwt": checks.identity_token(server, audience)})
    return in_vault(server, "auth/jwt/login", f"-d '{request}'")


def read_secret(server, project_id):
    session = log_in(server, server.tenant.project_id)["auth"]["client_token"]
    return in_vault(server, f"secret/data/{project_id}/database", f"-H 'X-Vault-Token: {session}'")


def claim_of(server, **changes):
    own = {"port_id": server.port["id"], "instance_id": server.id, "project_id": server.tenant.project_id}
    return own | {"network_id": server.port["network_id"]} | changes


def test_a_guest_reads_its_projects_secret_from_vault_and_another_projects_guest_cannot(vault, red, blue):
    project = red.tenant.project_id
    assert read_secret(red, project)["data"]["data"] == {"password": "of-red1"}
    assert "permission denied" in str(read_secret(blue, project)["errors"])
    assert "project_id" in str(log_in(blue, project)["errors"])
    assert "audience" in str(log_in(red, project, "another")["errors"])


def test_a_host_gets_no_token_for_another_hosts_guest(cloud, issuer, red):
    answers = {name: issuer.ask_as_host(issuer.certificate(name), **claim_of(red)).status for name in cloud.doorsteps}
    assert answers == {name: 200 if name == red.host else 403 for name in cloud.doorsteps}
    for unknown in ("port_id", "instance_id"):
        absent = claim_of(red, **{unknown: "00000000-0000-4000-8000-000000000000"})
        assert issuer.ask_as_host(issuer.certificate(red.host), **absent).status == 403


@pytest.mark.parametrize(("section", "words"), [("neutron", "[neutron]"), ("nova", "compute service refuses")])
def test_an_account_that_cannot_read_enough_is_named(cloud, issuer, red, section, words):
    weak = Issuer(cloud.lab, cloud.keystone.add_account(f"weak-{section}", "services", ("reader",)), start=False)
    weak.sections = issuer.sections | {"issuer": weak.sections["issuer"], section: weak.sections[section]}
    weak.configure()
    checked = weak.command("--check")
    assert (checked.returncode, words in checked.stderr) == (1, True), checked.stderr
    weak.start()
    assert weak.ask_as_host(weak.certificate(red.host), **claim_of(red)).status == 503
    weak.stop()


def test_a_forged_device_id_and_a_subport_get_none_even_from_a_host_that_lies(cloud, issuer, red, blue):
    def status(host, port, instance_id, project_id):
        return issuer.ask_as_host(
            issuer.certificate(host), port["id"], instance_id, project_id, port["network_id"]
        ).status

    def refused_because():
        return json.loads(issuer.daemon.output().rpartition(" refused ")[2].splitlines()[0])["reason"]

    def forge(tenant, host, instance_id):
        port = tenant.neutron.create("port", network_id=tenant.network["id"], device_id=instance_id)
        return cloud.neutron.admin.update("port", port["id"], device_owner="compute:nova", **{"binding:host_id": host})

    (elsewhere,) = cloud.doorsteps.keys() - {red.host}
    forged = forge(blue.tenant, red.host, red.id)
    assert status(red.host, forged, red.id, red.tenant.project_id) == 403
    assert status(red.host, forged, red.id, blue.tenant.project_id) == 403
    assert refused_because() == "the instance is in another project than the port"
    own_project = forge(red.tenant, elsewhere, red.id)
    assert status(elsewhere, own_project, red.id, red.tenant.project_id) == 403
    assert refused_because() == "Nova does not run the instance on this host"
    for port in (forged, own_project):
        cloud.neutron.admin.call("DELETE", f"ports/{port['id']}")

    subport = blue.tenant.neutron.create("port", network_id=blue.tenant.neutron.network("192.168.7.0/24")["id"])
    vlan = {"port_id": subport["id"], "segmentation_type": "vlan", "segmentation_id": 7}
    blue.tenant.neutron.create("trunk", port_id=blue.port["id"], sub_ports=[vlan])
    cloud.neutron.wait_active(subport)
    assert status(blue.host, subport, blue.id, blue.tenant.project_id) == 403
    blue.ssh(f"ip link add link eth0 name vlan7 address {subport['mac_address']} type vlan id 7 && /dhcp vlan7")
    asked = blue.ssh(f"curl -sS --interface vlan7 -H 'Metadata: true' '{METADATA}{checks.IDENTITY}vault'")
    assert asked.stdout == "Only a VM's own NIC gets an identity token.\n"


def test_tokens_keep_coming_through_a_live_migration_and_a_key_rotation(cloud, issuer, vault, red):
    def polls():
        return [line.rpartition(" ")[::2] for line in red.ssh("cat /run/tokens").stdout.splitlines()]

    def key_ids():
        return {jwt.get_unverified_header(token)["kid"] for token, status in polls() if status == "200"}

    poller = red.ssh(POLL).stdout.strip()
    cloud.wait_until(key_ids, "a first token")
    assert issuer.command("--rotate", 10).returncode == 0
    checks.migrate(User(cloud, cloud.keystone.admin), red)
    so_far = len(polls())
    cloud.wait_until(lambda: len(key_ids()) == 2 and len(polls()) > so_far + 1, "the next key, on the next host")
    red.ssh(f"kill {poller}")
    seen, keys = polls()[:-1], issuer.key_set()
    failed = [status for _, status in seen if status != "200"]
    print(f"{len(seen)} requests for a token; failed: {failed}")
    # A connection does not move with its guest, so the one request that is under way may be lost.
    assert failed in ([], ["000"])
    assert {issuer.verify(token, key_set=keys)["instance_id"] for token, status in seen if status == "200"} == {red.id}
    assert read_secret(red, red.tenant.project_id)["data"]["data"] == {"password": "of-red1"}


def test_a_guest_with_no_stored_credential_lists_its_projects_servers(cloud, issuer, red, blue):
    admin, project = User(cloud, cloud.keystone.admin), red.tenant.project_id
    run("bash", "-ec", recipe("openstack identity", issuer, project), env=admin.env, cwd=admin.directory, timeout=900)
    url = apache_before(cloud.keystone, issuer, cloud.lab)
    blues_token, for_vault = checks.identity_token(blue, "keystone"), checks.identity_token(red, "vault")

    # The VM's image has no Python, so a namespace takes its place on its port.
    host = cloud.doorsteps[red.host].host
    red.tenant.run("server", "stop", red.id)
    red.wait_status("SHUTOFF")
    guest = Guest(host, red.port["mac_address"], red.tenant.neutron.cidrs(red.port), mtu=1400)
    ip("route add default via 10.0.0.1", namespace=guest.namespace)
    names = f"external_ids:iface-id={red.port['id']}", f"external_ids:vm-uuid={red.id}"
    host.vsctl("add-port", "br-int", guest.tap, "--", "set", "Interface", guest.tap, *names)
    guest.wait_served(within=300)

    path = f"{os.path.dirname(sys.executable)}:{NEUTRON.path}/bin:{os.environ['PATH']}"
    env = {"PATH": path, "OS_AUTH_URL": url, "HOME": str(cloud.lab.folder("empty"))}
    script = recipe("export OS_AUTH_TYPE", issuer, project)
    listing = guest.run("bash", "-ec", script, env=env, timeout=600).stdout
    assert red.id in listing and blue.id not in listing
    for token in (blues_token, for_vault):
        other = script.replace("$(doorstep-guest identity --audience keystone)", token)
        refused = guest.run("bash", "-ec", other, env=env, timeout=600, check=False)
        assert (refused.returncode, "401" in refused.stderr) == (1, True), refused.stderr

    subject = f"project:{project}:instance:{red.id}"
    assert [forge_subject(each, issuer, subject) for each in (url, cloud.keystone.url)] == [401, 201]

    # With Nova away the issuer cannot judge, and says so.
    cloud.control.nova.server.stop()
    issuer.stop()
    issuer.start()
    assert ask(guest, timeout=120).status == 503
