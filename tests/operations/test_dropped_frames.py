"""Where a guest's frames reach Doorstep and get no answer, `trace` and a metric say so."""

import socket

import pytest

from doorstep.common.model.addresses import GATEWAY_MAC
from lab import guest_setups as setups
from lab.spoofer import Spoofer
from lab.system import wait_until
from tests.operations.test_diagnosis import broken, last_step, only_ovn
from tests.operations.test_monitoring import scrape, value
from tests.system.support import is_silent, reaches


def dropped(site, reason):
    return value(scrape(site), "doorstep_dropped_frames_total", reason=reason)


def wait_blamed(site, port, words):
    wait_until(lambda: words in last_step(site, port.id)["finding"], f"trace to say {words!r}", 60, interval=0.2)
    assert broken(site, port.id) == "frames"
    assert broken(site) is None


def test_a_pod_that_sends_from_its_own_address(site):
    port, before = site.boot(site.port.network), dropped(site, "foreign_address")
    assert is_silent(setups.add_pod(port.guest))
    wait_blamed(site, port, "no served address of the VM")
    wait_until(lambda: dropped(site, "foreign_address") > before, "the metric to rise", interval=0.2)
    site.cloud.destroy(port)


@pytest.mark.parametrize("shared_site", ["ovn"], indirect=True)
def test_a_neighbour_that_sends_datagrams_from_a_ports_address(site):
    port, neighbour, before = site.boot(site.port.network), site.boot(site.port.network), dropped(site, "foreign_mac")
    neighbour.guest.run("ip", "address", "add", f"{port.addresses[0]}/32", "dev", "eth0")
    assert not reaches(neighbour.guest, 53, kind=socket.SOCK_DGRAM, timeout=0.1, source=port.addresses[0])
    site.cloud.destroy(neighbour)
    wait_blamed(site, port, "datagrams were dropped")
    wait_until(lambda: dropped(site, "foreign_mac") > before, "the metric to rise", interval=0.2)
    site.cloud.destroy(port)


def test_a_stranger_blames_no_port(site):
    port, reason = site.boot(site.port.network), "unknown_port" if site.cloud.ovn else "foreign_address"
    before = dropped(site, reason)
    with Spoofer(port.guest) as spoofer:
        hop = port.network.metadata_mac if site.cloud.ovn else GATEWAY_MAC
        spoofer.send_datagrams(setups.made_up_mac(), hop, "192.0.2.1", 53, 5)
    wait_until(lambda: dropped(site, reason) == before + 5, "the metric to count each frame", interval=0.2)
    assert broken(site) is None
    site.cloud.destroy(port)


def test_a_vlan_tag_that_is_no_subports(site):
    network = site.cloud.network()
    if site.cloud.ovn:
        site.cloud.ovn.nbctl("set", "Logical_Switch", f"neutron-{network.id}", "other_config:vlan-passthru=true")
    port = site.boot(network)
    with Spoofer(port.guest, vlan=9) as spoofer:
        spoofer.try_handshakes(port.mac, network.metadata_mac, port.addresses[0], 1)
    wait_blamed(site, port, "VLAN tag")
    wait_until(lambda: dropped(site, "vlan_tag"), "the metric to rise", interval=0.2)
    site.cloud.destroy(port)


@only_ovn
def test_a_guest_that_ignores_its_ports_mac(site):
    port = site.boot(site.port.network)
    site.cloud.ovn.nbctl("--wait=hv", "lsp-set-addresses", port.id, f"{port.mac} {port.addresses[0]}", "unknown")
    setups.change_mac(port.guest, setups.made_up_mac())
    wait_until(lambda: is_silent(port.guest) and broken(site, port.id), "trace to notice", 60)
    wait_blamed(site, port, "none was completed")
    site.cloud.destroy(port)
