"""Every way that is known for a new VM to take an old one's place while the agent is away."""

import contextlib
import http.client
from functools import partial

from lab import faults
from lab.churn import ChurnResult, plug_at_same_number, unplug_and_wait, wait_out_handover
from lab.clouds.base import Port
from lab.guest import Guest
from lab.system import wait_until
from lab.traffic import META_DATA

OTHER_PROJECT = "another-project"


def numbered_guest(site):
    port = site.cloud.port(site.cloud.network())
    plug_at_same_number(site.cloud, port, site.cloud.guest_for(port))
    site.wait_served(port)
    return port


def wait_for_switch(site, tap):
    site.host.vsctl("wait-until", "Interface", tap, "ofport>0")
    if site.cloud.ovn:
        site.host.vsctl("wait-until", "Interface", tap, "external_ids:ovn-installed=true")
        site.cloud.ovn.nbctl("--wait=hv", "sync")


def same_place(site, old, meanwhile=lambda site: None):
    """The successor has the network, MAC, address and OpenFlow port number."""
    guest, new = old.guest, Port(old.network, old.cidrs, old.mac, project_id=OTHER_PROJECT)
    meanwhile(site)
    left_at = unplug_and_wait(old)
    site.cloud.delete(old)
    site.cloud.save(new)
    plug_at_same_number(site.cloud, new, guest)
    wait_for_switch(site, guest.tap)
    return new, left_at


def stranger(site, old, with_database):
    """The successor has only the address and the number, which a switch that has restarted gives out again."""
    guest, left_at = old.guest, unplug_and_wait(old)
    guest.destroy()
    faults.restart_as_ovs_ctl(site, with_database)
    new = site.cloud.port(site.cloud.network(), project_id=OTHER_PROJECT)
    plug_at_same_number(site.cloud, new, site.cloud.guest_for(new))
    wait_for_switch(site, new.guest.tap)
    return new, left_at


def subport(site, old):
    """The old port becomes a subport of another project's VM. This kernel may lack VLANs, so a bridge plays that VM."""
    cloud, host, guest = site.cloud, site.host, old.guest
    parent, inside = cloud.port(cloud.network("10.9.0.0/24"), project_id=OTHER_PROJECT), site.lab.unique("in")
    left_at = unplug_and_wait(old)
    cloud.delete(old)
    new = cloud.add_subport(parent, old.network, 7, cidrs=old.cidrs, mac=old.mac, id=old.id)
    if not cloud.ovn:
        plug_at_same_number(cloud, new, guest)
        return new, left_at
    guest.destroy()
    new.guest = Guest(host, new.mac, new.cidrs, old.network.next_hop)
    host.add_bridge(inside)
    for bridge_words, name, peer in (
        (("add-port", inside, f"{inside}a"), f"{inside}a", f"{inside}b"),
        (cloud.plug_words(parent, f"{inside}b"), f"{inside}b", f"{inside}a"),
    ):
        host.vsctl(*bridge_words, "--", "set", "Interface", name, "type=patch", f"options:peer={peer}")
    host.vsctl("add-port", inside, new.guest.tap, "tag=7")
    wait_for_switch(site, f"{inside}b")
    return new, left_at


# Each returns the successor once the switch would carry its packets, and the time at which the old VM left.
WAYS = {
    "in the same place": same_place,
    "after the database restarted": partial(same_place, meanwhile=faults.restart_local_database),
    "after ovs-ctl restart": partial(same_place, meanwhile=faults.restart_as_ovs_ctl),
    "after a restart that lost the flows": partial(same_place, meanwhile=faults.restart_switch),
    "a stranger after ovs-ctl restart": partial(stranger, with_database=True),
    "a stranger after the switch alone restarted": partial(stranger, with_database=False),
    "as a subport": subport,
}


def succeed(site, way, away):
    """Return what the successor got: while the agent was away, when it came back, and afterwards."""
    result, old = ChurnResult(cycles=1), numbered_guest(site)
    with contextlib.ExitStack() as clients:
        with away(site):
            new, left_at = way(site, old)
            wait_out_handover(left_at)
            waiting = None
            with contextlib.suppress(OSError), new.guest.impatient():
                waiting = clients.enter_context(contextlib.closing(new.guest.http(timeout=1)))
                waiting.request("GET", META_DATA)
                result.reached += 1
        # A connection that is made on the old VM's flows is cut with them.
        wait_until(
            lambda: old.instance_id not in site.haproxy.ask("@1 show map slots.map"), "the old VM to be forgotten"
        )
        site.wait_served(new)
        with contextlib.suppress(OSError, http.client.HTTPException):
            if waiting:
                result.judge(waiting.getresponse(), new.instance_id)
    with contextlib.closing(new.guest.http()) as client:
        client.request("GET", META_DATA)
        result.judge(client.getresponse(), new.instance_id)
    site.cloud.destroy(new)
    return result
