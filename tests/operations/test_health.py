"""Whenever a guest that should be served gets no metadata, health says so, and it is green again afterwards."""

import json
import signal

import pytest

from doorstep.common.contracts import liveness
from lab.backends import Echo
from lab.churn import agent_that_only_renews
from lab.clouds import CLOUDS
from lab.faults import FAULTS, OUTAGES
from lab.pki import Authority
from lab.prometheus import scrape, value
from lab.system import kill, wait_until
from lab.traffic import META_DATA
from tests.system.support import only_ovn

# The switch has no part in Nova's faults, so one driver is enough for them.
CASES = sorted((driver or "ovs", name) for name, (_, driver, _) in OUTAGES.items())
CUTTING = {**FAULTS, "HAProxy killed": lambda site: [kill(pid) for pid in site.pids("haproxy")]}


def is_served(port, timeout=1):
    answer = port.guest.answer_or_none(META_DATA, timeout=timeout)
    return answer is not None and answer.status == 200


def codes(site):
    return {each["code"] for each in site.doorstep.status()["troubles"]}


def health_lines(site):
    """Earlier agents wrote to the same log, and their verdicts do not count."""
    own = site.doorstep.agent.output().rpartition("INFO driver ")[2]
    return [line.partition("health: ")[2] for line in own.splitlines() if "health: " in line]


@pytest.mark.parametrize(("shared_site", "name"), CASES, indirect=["shared_site"], scope="module")
def test_an_outage_is_named_while_it_lasts(site, name):
    outage, _, code = OUTAGES[name]
    with outage(site) as port:
        wait_until(lambda: code in codes(site), f"the trouble {code}", 60)
        assert not is_served(port)
        is_own = code in ("ovn_flows_missing", "facts_missing")
        assert site.doorstep.command("status", "--local").returncode == is_own
    site.wait_served(port)
    if port is not site.port:
        site.cloud.destroy(port)


@pytest.mark.parametrize("name", CUTTING)
def test_under_a_fault_that_is_not_yet_repaired_health_follows_the_guest(site, name):
    """With the agent stopped the damage stays, and `status` must find it by looking."""
    site.wait_served(site.port)
    with agent_that_only_renews(site):
        CUTTING[name](site)
        wait_until(lambda: not site.doorstep.port(site.port.id)["ready"] or is_served(site.port), "agreement", 60)
    site.wait_served(site.port)


@only_ovn
def test_guests_refusals_reach_the_metric_the_log_and_neutrons_keys(site):
    def heartbeat():
        key = f'external_ids:"{liveness.HEARTBEAT_KEY}"'
        return site.cloud.ovn.sbctl("--if-exists", "get", "Chassis_Private", site.host.chassis, key).strip('"')

    wait_until(lambda: health_lines(site)[-1:] == ["healthy"], "a first verdict", 60)
    wait_until(lambda: heartbeat() != liveness.DEAD, "Neutron to be told", 60)
    earlier = len(health_lines(site))
    with OUTAGES["secret changed"][0](site):
        assert site.port.guest.request(META_DATA).status == 403
        wait_until(lambda: heartbeat() == liveness.DEAD, "Neutron to be told", 60)
        assert value(scrape(site), "doorstep_healthy") == 0
    wait_until(lambda: heartbeat() != liveness.DEAD, "Neutron to be told", 60)
    assert value(scrape(site), "doorstep_healthy") == 1
    sick, well = health_lines(site)[earlier:]
    assert sick.startswith("not healthy: wrong_secret: Nova refuses") and well == "healthy"

    kill(site.pids("haproxy")[0])
    wait_until(lambda: "haproxy had ended" in site.doorstep.agent.output(), "the restart to be logged", 60)
    site.doorstep.stop()
    assert heartbeat() == liveness.DEAD


@only_ovn
def test_a_channel_counts_only_where_a_guest_may_use_it(site):
    backend = Echo(site.lab)
    backend.stop()
    channels = {
        "dead": {"protocol": "tcp", "port": 1688, "backends": [str(backend)]},
        "nameless": {"protocol": "tcp", "port": 1689, "backends": ["nowhere.invalid:1"]},
    }
    site.set_channels(**{name: each | {"networks": []} for name, each in channels.items()})
    wait_until(lambda: f"{backend} unknown" in site.doorstep.command("status").stdout, "the channels", 60)
    assert codes(site) == set()
    site.set_channels(**{name: each | {"networks": ["*"]} for name, each in channels.items()})
    wait_until(lambda: codes(site) == {"channel_down", "name_unresolved"}, "both troubles", 60)
    wait_until(lambda: f"{backend} down" in site.doorstep.command("status").stdout, "the backend to be down", 60)
    assert json.loads(site.doorstep.command("status", "--local", "--json").stdout)["healthy"]

    site.set_channels(signed=channels["dead"] | {"protocol": "http", "networks": ["*"], "signing_key": "absent.key"})
    assert "absent.key" in site.doorstep.command("trace", site.port.id, "--channel", "signed").stderr
    site.set_channels()


@only_ovn
def test_a_row_that_a_stock_agent_left_before_a_reboot_holds_nothing(site):
    network = site.cloud.network("10.9.0.0/24")
    ghost = "--", "set", "Interface", "tapghost0", f"external_ids:iface-id={network.metadata_port_id}"
    site.host.vsctl("add-port", "br-int", "tapghost0", *ghost)
    port = site.boot(network)
    assert codes(site) == set()
    site.host.vsctl("del-port", "tapghost0")
    assert is_served(port, timeout=30)
    site.cloud.destroy(port)


def test_a_southbound_certificate_that_fails_is_named(lab):
    cloud, ours, theirs, port = CLOUDS["ovn"](lab), Authority(lab), Authority(lab), lab.free_port()
    server, (certificate, key) = cloud.ovn.sb_server, ours.issue("southbound")
    server.stop()
    server.command += [f"--remote=pssl:{port}:{lab.address}", f"--ca-cert={ours.file}"]
    server.command += [f"--private-key={key}", f"--certificate={certificate}"]
    server.start()
    doorstep = cloud.doorstep(start=False)
    for trusted, words in ((theirs, "does not pass ovn_sb_ca_cert"), (ours, "may refuse ovn_sb_certificate")):
        certificate, key = theirs.issue(lab.unique("chassis"))
        tls = {"ovn_sb_private_key": key, "ovn_sb_certificate": certificate, "ovn_sb_ca_cert": trusted.file}
        doorstep.configure({"ovn": {"ovn_sb_connection": f"ssl:{lab.address}:{port}", **tls}})
        doorstep.start(wait=False)
        wait_until(lambda words=words: words in doorstep.agent.output(), words, 60)
        assert doorstep.command("status", "--local").returncode == 0
        doorstep.stop(signal.SIGKILL)
