"""Things that happen to a hypervisor. Each of FAULTS returns once the part that it hit is back."""

import contextlib
import signal
from functools import partial

from doorstep.common.contracts.records import FACTS_KEY
from lab.ovn import SCHEMAS
from lab.system import kill, run, wait_until

_OVS_SAVE = "/usr/share/openvswitch/scripts/ovs-save"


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


def save_flows(site, bridges=()):
    """Return the script with which `ovs-ctl` would restore these bridges' flows, or all."""
    return site.host.run(_OVS_SAVE, "save-flows", *(bridges or site.host.vsctl("list-br").split())).stdout


def restart_as_ovs_ctl(site, with_database=True, saved=None, meanwhile=lambda: None):
    """Save the flows, restart the switch, and restore them before it forwards again."""
    host, saved = site.host, saved or save_flows(site)
    host.vswitchd.stop(signal.SIGTERM)
    if with_database:
        host.ovsdb_server.stop(signal.SIGTERM)
        host.ovsdb_server.start()
    host.vsctl("--retry", "--no-wait", "set", "Open_vSwitch", ".", "other_config:flow-restore-wait=true")
    host.vswitchd.start()
    _wait_for_switch(host)
    meanwhile()
    host.run("sh", "-c", saved, check=False)
    host.vsctl("remove", "Open_vSwitch", ".", "other_config", "flow-restore-wait")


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
    "switch restarted by ovs-ctl": restart_as_ovs_ctl,
    "local database restarted": restart_local_database,
    "control plane restarted": restart_control_plane,
    "flows deleted": lambda site: site.host.ofctl("del-flows", "br-doorstep"),
    "ports deleted": delete_ports,
    "bridge deleted": lambda site: site.host.vsctl("del-br", "br-doorstep"),
    "links deleted": delete_links,
    "links set down": lower_links,
    "namespace deleted": lambda site: run("ip", "netns", "delete", site.doorstep.status()["namespace"]),
}


def _outage(steps):
    """Like contextmanager, but what follows the `yield` runs even if the block fails."""

    @contextlib.contextmanager
    def lasting(site, **options):
        halves = steps(site, **options)
        try:
            yield next(halves)
        finally:
            next(halves, None)

    return lasting


@_outage
def _nova_answers(site, status):
    site.nova.fails_with = status
    yield site.port
    site.nova.fails_with = None


@_outage
def _secret_changed(site):
    usual, site.nova.secret = site.nova.secret, "another"
    yield site.port
    site.nova.secret = usual


@_outage
def _nova_stopped(site):
    site.nova.stop()
    yield site.port
    site.nova.start()


@_outage
def _integration_bridge_emptied(site):
    site.host.controller.stop(signal.SIGKILL)
    site.host.ofctl("del-flows", "br-int")
    yield site.port
    site.host.controller.start()


@_outage
def _controller_dead(site):
    site.host.controller.stop(signal.SIGKILL)
    yield site.cloud.boot(site.port.network)
    site.host.controller.start()


@_outage
def _southbound_frozen(site):
    kill(site.cloud.ovn.sb_server.pid, signal.SIGSTOP)
    yield site.cloud.boot(site.port.network)
    kill(site.cloud.ovn.sb_server.pid, signal.SIGCONT)


@_outage
def _southbound_emptied(site):
    ovn = site.cloud.ovn
    for daemon in (ovn.northd, site.host.controller, ovn.sb_server):
        daemon.stop(signal.SIGKILL)
    (ovn.directory / "sb.db").unlink()
    run("ovsdb-tool", "create", ovn.directory / "sb.db", f"{SCHEMAS}/ovn-sb.ovsschema")
    ovn.sb_server.start()
    yield site.port
    ovn.northd.start()
    # ovn-controller 23.03 can hang for good if it starts while the database is being filled.
    ovn.nbctl("--wait=sb", "sync")
    site.host.controller.start()


@_outage
def _metadata_port_deleted(site):
    site.cloud.ovn.nbctl("lsp-del", site.port.network.metadata_port_id)
    yield site.port
    site.cloud.save_network(site.port.network)


@_outage
def _facts_removed(site):
    site.host.vsctl("remove", "Port", site.port.guest.tap, "external_ids", f'"{FACTS_KEY}"')
    yield site.port
    site.cloud.save(site.port)


# Doorstep cannot repair these. Each lasts for a `with` block, which gets a port that it cuts off from `site`.
# With it go the driver that it needs, if only one has it, and the trouble that names it.
OUTAGES = {
    "Nova stopped": (_nova_stopped, None, "nova_down"),
    "Nova failing": (partial(_nova_answers, status=500), None, "nova_failing"),
    "secret changed": (_secret_changed, None, "wrong_secret"),
    **{f"{n} for all": (partial(_nova_answers, status=n), None, "nova_refusing") for n in (301, 400, 401, 404)},
    "br-int emptied": (_integration_bridge_emptied, "ovn", "ovn_flows_missing"),
    "ovn-controller dead": (_controller_dead, "ovn", "ovn_flows_missing"),
    "Southbound frozen": (_southbound_frozen, "ovn", "binding_missing"),
    "Southbound emptied": (_southbound_emptied, "ovn", "binding_missing"),
    "metadata port deleted": (_metadata_port_deleted, "ovn", "metadata_port_missing"),
    "facts removed": (_facts_removed, "ovs", "facts_missing"),
}
