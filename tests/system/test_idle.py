"""What no guest needs costs the cloud nothing. These paths are the same on both drivers."""

import contextlib

import pytest

from doorstep.common.errors import HostError
from lab.backends import Echo
from lab.deployment import Deployment
from lab.pki import Authority
from lab.system import wait_until
from lab.upstream import Upstream
from tests.system.support import who


def at(upstream):
    return f"{upstream.address}:{upstream.port}"


def row(site, upstream):
    return next(each for each in site.haproxy.statistics() if each["addr"] == at(upstream))


def wait_checks(site, upstream, running):
    """HAProxy shows no result for a check that is turned off."""

    def is_so():
        with contextlib.suppress(HostError):
            return bool(row(site, upstream)["check_status"]) == running

    wait_until(is_so, f"checks to be running: {running}", 30)


def served_since_before_the_agent_started(site):
    """A plug keeps the checks awake for a minute, and a port that the agent finds does not."""
    port = site.cloud.boot(site.cloud.network())
    site.doorstep.start()
    site.wait_served(port)
    return port


def test_novas_checks_rest_until_a_guest_asks_or_is_plugged(lab):
    own = Authority(lab)
    nova = Upstream(lab, own.server_context("infra1", address=lab.address))
    https = {"DEFAULT": {"nova_metadata_protocol": "https", "auth_ca_cert": own.file}}
    site = Deployment(lab, "ovs", nova, sections=https, start=False)
    port = served_since_before_the_agent_started(site)
    wait_checks(site, nova, running=False)
    assert site.doorstep.status()["healthy"]
    assert not row(site, nova)["check_status"]

    # The guest's request is all that tells HAProxy, and then the agent, of another certificate.
    nova.stop()
    nova.tls = own.server_context("infra2", address=lab.address)
    nova.start()
    assert port.instance_id in port.guest.wait_served(timeout=10, within=30).text
    wait_checks(site, nova, running=False)
    site.boot()
    wait_checks(site, nova, running=True)


def test_an_address_that_is_down_keeps_its_reason_at_rest_and_serves_the_first_guest_that_asks(lab):
    site = Deployment(lab, "ovs", start=False)
    site.nova.stop()
    port = served_since_before_the_agent_started(site)
    wait_checks(site, site.nova, running=False)
    assert "Connection refused" in site.doorstep.command("status", "--local").stdout
    site.nova.start()
    assert row(site, site.nova)["status"] == "DOWN"
    assert who(port.guest) == port.instance_id
    wait_until(lambda: row(site, site.nova)["status"] == "UP", "a check to pass")


def test_an_interval_that_is_set_keeps_the_checks_running(lab):
    site, checks = Deployment(lab, "ovs", nova_check_interval=1), []
    site.nova.script = checks.append
    # With no interval, the checks would have stopped after five seconds.
    wait_until(lambda: len(checks) >= 8, "eight checks", 20)
    site.doorstep.configure(nova_check_interval="")
    wait_checks(site, site.nova, running=False)


@pytest.mark.parametrize("protocol", ["http", "udp"])
def test_a_channel_that_no_local_guest_may_use_is_not_checked_and_its_edits_reload_nothing(lab, protocol):
    site = Deployment(lab, "ovs", max_connections=4096)
    port, elsewhere = site.boot(), site.cloud.network()
    clock, old, new = (Upstream(lab, secret=None) for _ in range(3))
    echo = Echo(lab)
    used = {"protocol": "udp", "port": 123, "backends": [echo], "health_check_port": clock.port, "networks": ["*"]}

    def unused(upstream, **more):
        way = {"backends": [at(upstream)], "health_check_path": "/"} if protocol == "http" else {"backends": [echo]}
        return {"protocol": protocol, "port": 81, "health_check_port": upstream.port, **way, **more}

    # A changed option puts the channel into HAProxy.
    site.set_channels(used=used, unused=unused(old, networks=[elsewhere.id]))
    assert site.haproxy_reloads() == 0
    site.doorstep.configure(nova_concurrency=32)
    wait_until(site.haproxy_reloads, "the reload")
    wait_until(lambda: clock.accepted >= 4, "six seconds of the other channel's checks")
    site.set_channels(used=used, unused=unused(new, networks=[elsewhere.id]), more=unused(old, port=82, projects=["p"]))
    site.set_channels(used=used, unused=unused(new, networks=[elsewhere.id]))
    assert (old.accepted, new.accepted, site.haproxy_reloads()) == (0, 0, 1)
    status = site.doorstep.status()
    assert status["healthy"]
    assert {each["name"]: each["backends"][0]["up"] for each in status["channels"]} == {"used": True, "unused": None}

    newcomer = site.boot(elsewhere)
    if protocol == "http":
        assert newcomer.guest.request("/x", port=81).status == 200
    wait_until(lambda: new.accepted > len(new.received), "a check")
    assert (old.accepted, who(port.guest)) == (0, port.instance_id)


def test_a_guest_is_never_given_a_channel_in_the_form_that_it_had_while_unused(lab):
    site = Deployment(lab, "ovs")
    port, old, new = site.boot(), Upstream(lab, secret=None), Upstream(lab, secret=None)
    web = {"protocol": "http", "port": 81}
    site.set_channels(web={**web, "backends": [at(old)], "networks": [port.network.id]})
    site.set_channels(web={**web, "backends": [at(new)], "projects": ["p"]})
    # HAProxy cannot be given a new configuration while this is in the way.
    (site.state.path / "haproxy.cfg.candidate").mkdir()
    with pytest.raises(TimeoutError):
        site.set_channels(within=2, web={**web, "backends": [at(new)], "networks": [port.network.id]})
    assert "haproxy" in site.troubles()
    with pytest.raises(OSError):
        port.guest.request("/x", port=81)
    (site.state.path / "haproxy.cfg.candidate").rmdir()
    wait_until(lambda: site.report()["in_sync"], "the reload")
    assert port.guest.request("/x", port=81).status == 200
    assert (len(old.received), len(new.received)) == (0, 1)


def test_a_backend_that_was_down_when_the_last_guest_left_is_not_held_to_be_down(lab):
    site, web = Deployment(lab, "ovs"), Upstream(lab, secret=None)
    port = site.boot()
    web.stop()
    site.set_channels(web={"protocol": "http", "port": 81, "backends": [at(web)], "networks": ["*"]})
    wait_until(lambda: row(site, web)["status"] == "DOWN", "the check to fail")
    site.cloud.destroy(port)
    wait_checks(site, web, running=False)
    assert row(site, web)["status"] == "no check"
