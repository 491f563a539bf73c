"""Real Nova serves guests, with no Neutron to install."""

import contextlib
import gzip
import http.client
import json
import os
import random

import pytest

from lab.deployment import Deployment
from lab.guards import USER_DATA, Wiretap, refuser
from lab.guest import Answer
from lab.openstack.nova import Nova
from lab.site import Lab
from lab.system import wait_until
from lab.traffic import META_DATA

SECRETS = (
    *(USER_DATA, "/openstack/2012-08-10/user_data", "/latest/user-data", "/1.0/user-data", "/ec2/2009-04-04/user-data"),
    *(f"/openstack/latest/{name}" for name in ("password", "vendor_data.json", "vendor_data2.json")),
)
HARMLESS = META_DATA, "/openstack/latest/network_data.json", "/latest/meta-data/hostname", "/openstack/latest"


@pytest.fixture(scope="module")
def nova():
    with Lab() as lab:
        yield Nova(lab)


@pytest.mark.core
@pytest.mark.parametrize("driver", ["ovn", "ovs"])
def test_guests_with_one_address_each_get_what_nova_holds_for_them(nova, driver):
    site, ports = Deployment(nova.lab, driver, nova=nova), {}
    for user_data in (gzip.compress(b"#cloud-config\n" * 100), b"\xff\xfe\x00" + os.urandom(40_000)):
        instance = nova.add_instance(user_data=user_data, metadata={"role": "Größe"})
        ports[user_data] = site.boot(instance_id=instance.id, project_id=instance.project_id)
    assert len({tuple(port.addresses) for port in ports.values()}) == 1
    for user_data, port in ports.items():
        for family in (4, 6):
            assert port.guest.request("/openstack/latest/user_data", family=family, timeout=60).body == user_data

    # With a subport, the responder fetches Nova's document and adds to it.
    subport = site.cloud.add_subport(port, site.cloud.network("10.5.0.0/24"), 7)
    wait_until(lambda: site.port_report(port)["subports"] == 1, "the subport", 60)
    document = json.loads(port.guest.request(META_DATA, timeout=60).body)
    assert (document["uuid"], document["meta"]["role"]) == (port.instance_id, "Größe")
    assert subport.id in document["meta"][f"trunk_details::{port.mac}"]
    assert "Traceback" not in site.logs()


def spelling(path, chance):
    """Return a request target that may mean the same path to Nova."""
    detours = "/", "/", "/", "//", "/./", "/x/../", "/%zz/../", "/%00/../", "/%ff/%2e%2E/", "%2f", "%2F", "/;/../"
    share = chance.choice((0, 0.2, 1))

    def escaped(letter):
        return chance.choice(("%{:02x}", "%{:02X}")).format(ord(letter)) if chance.random() < share else letter

    start = chance.choice(("", "", "", "http://169.254.169.254"))
    start += chance.choice(("", "", "", "", "/..", "/doorstep/..", f"/%{'25' * 1900}/.."))
    steps = "".join(chance.choice(detours) + "".join(map(escaped, step)) for step in path.split("/")[1:])
    return start + steps + chance.choice(("", "", "/", "//", "/.", "/x/..", "%2f", "?", "?user_data", "?/../x", "#x"))


@pytest.mark.core
def test_each_guard_holds_for_every_spelling_that_nova_accepts(nova):
    site = Deployment(nova.lab, "ovs", nova=nova, requests_per_second=0)
    instance = nova.add_instance(user_data=b"the join token")
    port = site.boot(instance_id=instance.id, project_id=instance.project_id)
    chance = random.Random(20)
    targets = {spelling(path, chance): path for path in (*SECRETS, *HARMLESS) for _ in range(25)}
    targets |= dict.fromkeys(("openstack/latest/user_data", "latest/user-data", "x/../1.0/user-data"), USER_DATA)

    def set_policy(**keys):
        port.policy = keys
        site.cloud.save(port)
        wait_until(lambda: site.doorstep.own_policy(port.id) == keys, "the policy", 60)

    def answers(asked):
        """Ask on one connection, for as long as it is kept."""
        connection = port.guest.connect(timeout=60)
        for target in asked:
            connection.sendall(f"GET {target} HTTP/1.1\r\nUser-Agent: test\r\nHost: 169.254.169.254\r\n\r\n".encode())
            response = http.client.HTTPResponse(connection)
            response.begin()
            yield target, Answer(response.status, response.headers, response.read())
            if response.will_close:
                connection.close()
                connection = port.guest.connect(timeout=60)
        connection.close()

    served = {target: answer.body for target, answer in answers(targets) if answer.status == 200}
    user_data = {target for target, body in served.items() if body == b"the join token"}
    secret = {target for target in served if targets[target] in SECRETS}
    assert {targets[each] for each in served} == {*SECRETS, *HARMLESS}
    assert len(served) > 100 and len(user_data) > 40 and user_data < secret

    set_policy(hop_limit=1)
    with contextlib.closing(Wiretap(port.guest)) as tap:
        for target in served:
            tap.forget()
            assert [answer.status for _, answer in answers([target])] == [200]
            assert set(tap.hop_limits(b"HTTP/1.1 200")) == {1 if target in secret else 64}, target

    set_policy(user_data="boot", boot_seconds=1)
    wait_until(lambda: port.guest.request(USER_DATA, timeout=60).status == 403, "the boot window to close", 60)
    expected = {target: "user_data" if target in user_data else None for target in served}
    assert {target: refuser(answer) for target, answer in answers(served)} == expected
    for keys, guard in (({"enabled": False}, "enabled"), ({"tokens": "required"}, "tokens")):
        set_policy(**keys)
        assert {refuser(answer) for _, answer in answers(served)} == {guard}
    assert "Traceback" not in site.logs()
