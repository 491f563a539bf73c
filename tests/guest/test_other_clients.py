"""cloudbase-init, Ignition and AWS's clients, through Doorstep, against real Nova and against metadata_dir."""

import base64
import json

import pytest

from lab.clients import aws, cloudbase_init, ignition
from lab.guards import EVERY_GUARD
from lab.system import run, wait_until
from lab.traffic import PASSWORD

backends = pytest.mark.parametrize("backend", ["nova", "metadata_dir"])


@pytest.fixture(scope="module")
def network(cloud):
    """Stock clients must boot with every guard on."""
    return cloud.tenant.network("10.0.0.0/24", metadata_policy=EVERY_GUARD)


def rsa_key(path):
    """Write a private key, and return its public half as OpenSSH writes it."""
    run("openssl", "genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048", "-out", path)
    modulus = run("openssl", "rsa", "-in", path, "-noout", "-modulus").stdout.partition("=")[2]
    fields = b"ssh-rsa", (65537).to_bytes(3), b"\0" + bytes.fromhex(modulus)
    return "ssh-rsa " + base64.b64encode(b"".join(len(each).to_bytes(4) + each for each in fields)).decode()


@backends
def test_cloudbase_init_posts_a_password_that_the_keys_owner_can_read(cloud, network, backend, tmp_path):
    key = rsa_key(tmp_path / "key.pem")
    server = cloud.server(cloud.port(network), backend, "win1", user_data=b"#ps1\n", key=key)
    found = cloudbase_init.boot(server.guest, "first secret")
    assert (found["instance_id"], found["hostname"].split(".")[0]) == (server.id, "win1")
    assert (found["public_keys"], found["user_data"], found["had_password"]) == ([key], "#ps1\n", False)

    # Nova shows it only once its cache has expired.
    posted = wait_until(lambda: server.guest.request(PASSWORD).text, "the password", 90, interval=0.5)
    assert cloudbase_init.boot(server.guest, "second secret")["had_password"]
    if backend == "metadata_dir":
        assert cloud.agents[backend].command("password show", server.id, check=True).stdout == posted + "\n"
    decrypt = "openssl", "pkeyutl", "-decrypt", "-inkey", tmp_path / "key.pem"
    assert run(*decrypt, input=base64.b64decode(posted), text=False).stdout == b"first secret"


@backends
def test_ignition_fetches_its_configuration_or_learns_that_it_has_none(cloud, network, backend):
    user = {"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA deploy"]}
    config = json.dumps({"ignition": {"version": "3.2.0"}, "passwd": {"users": [user]}}).encode()
    configured, bare = (cloud.server(cloud.port(network), backend, user_data=each) for each in (config, None))
    assert ignition.fetch(configured.guest)["passwd"]["users"] == [user]
    assert not ignition.fetch(bare.guest).get("passwd")


def test_the_clients_of_aws_get_and_send_tokens(cloud, network):
    guest = cloud.server(cloud.port(network, metadata_policy={"tokens": "required"}), user_data=b"join").guest
    assert guest.request("/latest/user-data").status == 401
    assert aws.botocore_get(guest, "latest/user-data") == "join"
    facts = aws.facter(guest)
    assert (facts["userdata"], facts["metadata"]["local-ipv4"]) == ("join", guest.address)
    assert aws.ec2_metadata(guest, "--local-ipv4", "--user-data") == f"local-ipv4: {guest.address}\nuser-data: join\n"
