"""os-vif adds a guest's interface to the switch before its tap exists. The other tests plug a tap that is there."""

from lab.system import ip, wait_until
from tests.system.support import who


def test_a_guest_is_served_when_its_tap_comes_after_its_interface(site):
    port, tap = site.cloud.port(site.cloud.network()), site.lab.unique("tap")
    site.host.vsctl("--no-wait", *site.cloud.plug_words(port, tap))
    site.host.vsctl("wait-until", "Interface", tap, "ofport=-1")
    if site.cloud.ovn:
        # On OVN a port's flows name no interface, so they need not wait for it.
        wait_until(lambda: site.is_ready(port), "the port to be ready", 60)
    else:
        site.wait_skipped(port, "has not opened")

    guest = site.cloud.guest_for(port)
    ip(f"link set {guest.tap} down", f"link set {guest.tap} name {tap} up", namespace=site.host.namespace)
    guest.wait_served(within=60)
    assert who(guest) == port.instance_id
    assert "another VM took the MAC" not in site.logs()
