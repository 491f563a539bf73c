"""Things that happen to a hypervisor. Each returns once the part that it hit is back."""

from lab.system import run, wait_until


def _own_ports(site, *prefixes):
    names = site.host.vsctl("--bare", "--columns=name", "list", "Interface").split()
    return [name for name in names if name.startswith(prefixes)]


def _wait_for_switch(host):
    wait_until(lambda: host.run("ovs-ofctl", "show", "br-int", check=False).returncode == 0, "ovs-vswitchd", 60)


def restart_switch(site):
    host = site.host
    host.vswitchd.stop()
    host.vswitchd.start()
    _wait_for_switch(host)


def restart_local_database(site):
    host = site.host
    host.ovsdb_server.stop()
    host.ovsdb_server.start()
    # It runs no bridge until it has reconnected, for which it has a back-off of its own.
    _wait_for_switch(host)


def restart_control_plane(site):
    """ovn-controller and the Southbound database. The ovs driver has neither, and loses br-int's flows."""
    if ovn := site.cloud.ovn:
        for daemon in (site.host.controller, ovn.sb_server):
            daemon.stop()
            daemon.start()
        wait_until(lambda: run("ovsdb-client", "list-dbs", ovn.sb, check=False).stdout, "the database", 60)
    else:
        site.host.ofctl("del-flows", "br-int")
        site.host.ofctl("add-flow", "br-int", "priority=0,actions=NORMAL")


def delete_ports(site):
    site.host.vsctl(*(word for name in _own_ports(site, "ds") for word in ("--", "--if-exists", "del-port", name)))


def delete_links(site):
    for name in _own_ports(site, "dso-", "ds-gateway"):
        site.host.run("ip", "link", "delete", name, check=False)


def lower_links(site):
    for name in _own_ports(site, "dsi-", "ds-gateway"):
        site.host.run("ip", "link", "set", name, "down", check=False)


FAULTS = {
    "switch restarted": restart_switch,
    "local database restarted": restart_local_database,
    "control plane restarted": restart_control_plane,
    "flows deleted": lambda site: site.host.ofctl("del-flows", "br-doorstep"),
    "ports deleted": delete_ports,
    "bridge deleted": lambda site: site.host.vsctl("del-br", "br-doorstep"),
    "links deleted": delete_links,
    "links set down": lower_links,
    "namespace deleted": lambda site: run("ip", "netns", "delete", site.report()["namespace"]),
}
