"""The manual's way to change the shared secret fails no request."""

import itertools

from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import signature
from doorstep.responder.table import LiveTable
from lab.agent import SECRET
from lab.deployment import Deployment
from lab.openstack.nova import Nova
from lab.system import wait_until
from lab.traffic import META_DATA, Poller

NEW = "the-new-secret"


def set_secrets(site, port, first, second):
    """Return once the host signs with these."""
    site.doorstep.configure({"DEFAULT": {"metadata_proxy_shared_secret": first}}, second_shared_secret=second)

    def in_force():
        table = LiveTable.load(site.state.read(paths.RESPONDER_TABLE).splitlines())
        wanted = tuple(signature(each, port.instance_id) for each in (first, second) if each)
        return site.report()["in_sync"] and wanted in [each.signatures for each in table.guests.values()]

    wait_until(in_force, "the secrets to be in force", 60)


def test_the_secret_is_rotated_under_load_against_real_nova(lab):
    # Requests wait while Nova's worker starts, which takes long on a busy machine.
    site = Deployment(lab, "ovs", nova=Nova(lab), sections={"metadata_haproxy": {"timeout_server": 180}})
    instances = [site.nova.add_instance() for _ in range(2)]
    ports = [site.boot(instance_id=each.id, project_id=each.project_id) for each in instances]
    site.cloud.add_subport(ports[1], site.cloud.network("10.7.0.0/24"), 7)
    pollers = [Poller(port.guest, port.instance_id, timeout=180) for port in ports]

    def more_requests():
        for poller in pollers:
            poller.wait_for_more(30)

    with pollers[0], pollers[1]:
        set_secrets(site, ports[0], SECRET, NEW)
        more_requests()
        site.nova.reconfigure(metadata_proxy_shared_secret=NEW)
        wait_until(lambda: site.nova.request(instances[0], META_DATA).status == 403, "Nova's new secret", 180)
        more_requests()
        assert ports[0].guest.request("/openstack/latest/password", "POST", b"c2VjcmV0").status == 200
        for words in (["status"], ["rehearse"], ["trace", ports[0].id]):
            site.doorstep.command(*words, check=True)
        set_secrets(site, ports[0], NEW, "")
        more_requests()
    assert [(each.failures, each.wrong) for each in pollers] == [([], [])] * 2
    assert not any(each in site.logs() for each in (NEW, signature(NEW, instances[0].id)))


def test_a_round_robin_over_both_secrets_and_two_wrong_ones(lab):
    site = Deployment(lab, "ovs", second_shared_secret=NEW)
    port, secrets = site.boot(), itertools.cycle([NEW, SECRET])

    def next_server(received):
        if received.path == "/":
            return None
        is_right = received.header("X-Instance-ID-Signature") == [signature(next(secrets), port.instance_id)]
        return 200 if is_right else 403, {}, received.body

    site.nova.script = next_server
    for _ in range(5):
        assert port.guest.request(META_DATA).status == 200
        assert port.guest.request("/openstack/latest/password", "POST", b"word").body == b"word"

    site.nova.script, site.nova.secret = None, "a third"
    site.nova.received.clear()
    forged = {"X-Instance-ID-Signature": signature("a third", port.instance_id), "User-Agent": "any"}
    assert [port.guest.request(META_DATA, headers=forged).status for _ in range(20)] == [403] * 20
    assert len(site.nova.received) < 20 * 6
