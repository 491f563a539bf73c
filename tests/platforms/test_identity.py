"""This platform's HAProxy and libraries carry a request for an identity token."""

import pytest

from lab.deployment import Deployment
from lab.issuer import Issuer, ask
from lab.system import wait_until

pytestmark = pytest.mark.core


def test_a_guest_gets_an_identity_token_up_to_its_rate(lab):
    site, issuer = Deployment(lab, "ovs"), Issuer(lab, start=False)
    issuer.place(port := site.boot())
    issuer.start()
    issuer.enrol(site.doorstep, tokens_per_minute=2)
    assert issuer.verify(ask(port.guest).text)["instance_id"] == port.instance_id
    wait_until(lambda: ask(port.guest).status == 429, "the limit")
    assert " config :" not in site.logs()
