"""What must hold in a guest, and on every hypervisor, whatever has been done to a server."""

import json

from lab.issuer import Issuer
from lab.traffic import META_DATA
from lab.whole_cloud.tenant import METADATA

IDENTITY = "/doorstep/v1/identity?audience="


def user_data(word, then=""):
    """A script that leaves a word behind, to show which script ran."""
    return f"#!/bin/sh\necho {word} >/run/word\n{then}\n"


def boot_id(server):
    return server.ssh("cat /proc/sys/kernel/random/boot_id").stdout


def assert_booted_from_metadata(server, word):
    """The guest asks once for each document, and `ssh` gets in only with the key that it was given."""
    assert server.ssh("cat /run/missed /run/word; hostname").stdout.split() == [word, f"{server.name}.novalocal"]
    assert json.loads(server.ssh("cat /run/meta_data.json").stdout)["uuid"] == server.id


def assert_reads_own_data(server, interface="eth0"):
    document = json.loads(server.fetch(META_DATA, interface))
    assert (document["uuid"], document["project_id"]) == (server.id, server.tenant.project_id)
    assert document["public_keys"] == {server.key.private.name: server.key.public.read_text()}
    assert server.fetch("/openstack/latest/user_data", interface) == server.user_data
    return document


def wait_served_only_by(cloud, port_id, host):
    """With no host, until nobody knows the port."""

    def hosts():
        reports = {name: each.report()["ports"] for name, each in cloud.doorsteps.items()}
        return {name: port["ready"] for name, ports in reports.items() for port in ports if port["port_id"] == port_id}

    cloud.wait_until(lambda: hosts() == ({host: True} if host else {}), f"port {port_id} to be served only by {host}")


def assert_hosts_are_well(cloud):
    for doorstep in cloud.doorsteps.values():
        assert "Traceback" not in doorstep.agent.output()
        cloud.wait_until(lambda doorstep=doorstep: doorstep.command("status").returncode == 0, "a healthy host")


def migrate(admin, server):
    """Move a running server to the other hypervisor."""
    source, boot = server.host, boot_id(server)
    admin.run("server", "migrate", "--live-migration", "--block-migration", server.id)
    server.wait_status("ACTIVE")
    assert server.host != source
    server.wait_ssh()
    assert boot_id(server) == boot


def add_issuer(cloud):
    issuer = Issuer(cloud.lab, cloud.keystone.add_account("doorstep", "services", ("service", "reader")))
    checked = issuer.command("--check")
    assert checked.returncode == 0, checked.stderr
    for doorstep in cloud.doorsteps.values():
        issuer.enrol(doorstep, tokens_per_minute=0)
    return issuer


def identity_token(server, audience):
    """A busy machine can keep the issuer from its first answer, for which curl tries again."""
    return server.ssh(f"curl -fsS --retry 5 -H 'Metadata: true' '{METADATA}{IDENTITY}{audience}'").stdout
