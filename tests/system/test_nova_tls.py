"""Nova's certificate is verified as the stock agent verifies it."""

from functools import partial

import pytest

from lab.churn import agent_that_only_renews
from lab.deployment import Deployment
from lab.pki import Authority
from lab.system import wait_until
from lab.traffic import META_DATA, Poller
from lab.upstream import Upstream
from tests.system.support import nova_is_down, who


def show(nova, context):
    nova.stop()
    nova.tls = context
    nova.start()


def trusting_the_system(lab, nova, *authorities):
    """Nova's CA is the last of the system's bundle, as a site's own CA is."""
    bundle = lab.directory / "bundle.crt"
    bundle.write_text("".join(f"# A comment with an \u00e9\n{each.file.read_text()}" for each in authorities))
    https = {"DEFAULT": {"nova_metadata_protocol": "https"}}
    site = Deployment(lab, "ovs", nova, sections=https, nova_check_interval=1, start=False)
    site.doorstep.start = partial(site.doorstep.start, env={"SSL_CERT_FILE": str(bundle)})
    site.doorstep.start()
    return site


@pytest.mark.parametrize("name", ["infra1", None], ids=["with a name", "with no name"])
def test_a_nova_given_by_address_must_have_that_address_in_its_certificate(lab, name):
    public, own = Authority(lab), Authority(lab)
    nova = Upstream(lab, own.server_context(name, address=lab.address))
    site = trusting_the_system(lab, nova, public, own)
    port = site.boot()
    assert who(port.guest) == port.instance_id
    assert f"its certificate must list {lab.address}" in site.doorstep.command("check").stdout

    # With the agent away, only HAProxy stands between the signature and another holder of a trusted certificate.
    with agent_that_only_renews(site):
        nova.received.clear()
        show(nova, public.server_context("unrelated.example"))
        assert port.guest.request(META_DATA, timeout=30).status == 503
    wait_until(lambda: "IP address mismatch" in site.doorstep.command("status").stdout, "the reason")
    assert nova.received == []

    # The address passes to another of the site's servers, which has a certificate of its own.
    show(nova, own.server_context("infra2", address=lab.address))
    assert port.instance_id in port.guest.wait_served(timeout=10, within=60).text


def test_an_agent_that_restarts_while_nova_is_away_keeps_what_it_had_verified(lab):
    own = Authority(lab)
    site = trusting_the_system(lab, Upstream(lab, own.server_context("infra1", address=lab.address)), own)
    port = site.boot()
    port.guest.wait_served(timeout=10)
    site.nova.stop()
    site.doorstep.stop()
    site.doorstep.agent.start()
    wait_until(lambda: site.is_ready(port), "the agent")
    with agent_that_only_renews(site):
        site.nova.start()
        assert who(port.guest) == port.instance_id


def test_tls_is_verified_and_certificates_rotate_without_a_restart(lab):
    servers, old, new = Authority(lab), Authority(lab), Authority(lab)
    context = servers.server_context("nova.test", clients=old, address=lab.address)
    certificate, key = old.issue("host.test")
    stock = {"nova_metadata_protocol": "https", "auth_ca_cert": servers.file}
    stock |= {"nova_client_cert": certificate, "nova_client_priv_key": key}
    site = Deployment(lab, "ovs", Upstream(lab, context), sections={"DEFAULT": stock}, nova_check_interval=1)
    port = site.boot()
    port.guest.wait_served()
    reloads = site.haproxy.processes().reloads
    context.load_verify_locations(new.file)
    new_certificate, new_key = new.issue("host.test")
    with Poller(port.guest, port.instance_id) as poller:
        certificate.write_bytes(new_certificate.read_bytes())
        wait_until(lambda: "credentials_refused" in site.troubles(), "the mismatch to be refused")
        key.write_bytes(new_key.read_bytes())
        wait_until(lambda: site.haproxy_reloads() == reloads + 1, "the reload")
        poller.wait_for_more()
    assert poller.failures == []
    site.nova.stop()
    site.nova.tls = servers.server_context("nova.test", clients=new, address=lab.address)
    site.nova.start()
    assert who(port.guest) == port.instance_id
    site.doorstep.configure(nova_tls_server_name="other.test")
    wait_until(lambda: site.haproxy_reloads() == reloads + 2 and nova_is_down(site), "the wrong name to be refused")
    site.doorstep.configure({"DEFAULT": {"nova_metadata_insecure": "True"}})
    port.guest.wait_served()
    site.doorstep.configure(
        {"DEFAULT": {"nova_metadata_insecure": "False", "auth_ca_cert": old.file}}, nova_tls_server_name=""
    )
    wait_until(
        lambda: (site.haproxy_reloads() or 0) >= reloads + 4 and nova_is_down(site), "the wrong CA to be refused"
    )
