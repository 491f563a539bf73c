"""What other hosts' ports cost Doorstep, and what Doorstep costs the Southbound server."""

import contextlib
import json
import selectors
import signal
import socket
import threading
import time

from benchmarks.scale import populate, restart_seconds
from benchmarks.tools import Client, Plugger, Table, interface_of, machine_cpu, ms, say, settle
from doorstep.hypervisor.ovsdb.database import as_map, as_uuid
from doorstep.hypervisor.ovsdb.southbound import COLUMNS
from lab.clouds.base import PROJECT, Port, new_id, new_mac
from lab.deployment import Deployment
from lab.instant import InstantUpstream
from lab.site import Lab
from lab.system import wait_until
from lab.usage import cpu_seconds, pss_mib

AGENTS, PORTS_EACH, CHANGES, LIVES = 100, 50, 500, 20
_PER_DATAPATH = 1000


def _add_remote_ports(client, count):
    """Straight into the database, with ovn-northd stopped. Returns the name, UUID and chassis of each."""
    hosts, operations = [new_id() for _ in range(count // PORTS_EACH)], []
    for number, host in enumerate(hosts):
        encap = {"type": "geneve", "ip": f"10.200.{number // 256}.{number % 256}", "chassis_name": host}
        chassis = {"name": host, "encaps": ["named-uuid", f"e{number}"]}
        operations.append({"op": "insert", "table": "Encap", "uuid-name": f"e{number}", "row": encap})
        operations.append({"op": "insert", "table": "Chassis", "uuid": host, "row": chassis})
    client.transact(operations)
    ports = [(new_id(), new_id(), ["uuid", hosts[number // PORTS_EACH]]) for number in range(count)]
    for start in range(0, count, _PER_DATAPATH):
        datapath = {"tunnel_key": 100_000 + start}
        operations = [{"op": "insert", "table": "Datapath_Binding", "uuid-name": "net", "row": datapath}]
        for key, (name, row_uuid, host) in enumerate(ports[start : start + _PER_DATAPATH], 1):
            ids = {"neutron:device_id": new_id(), "neutron:project_id": PROJECT, "neutron:cidrs": "10.0.0.5/16"}
            row = {"logical_port": name, "datapath": ["named-uuid", "net"], "tunnel_key": key}
            row |= {"mac": f"{new_mac()} 10.0.0.5", "external_ids": as_map(ids)}
            row |= {"chassis": host, "requested_chassis": host}
            operations.append({"op": "insert", "table": "Port_Binding", "uuid": row_uuid, "row": row})
        client.transact(operations)
    return ports


def _churn(client, ports, pause=0.0):
    """Change ports one transaction at a time."""
    for _, row_uuid, _ in ports[:CHANGES]:
        where = [["_uuid", "==", ["uuid", row_uuid]]]
        client.transact([{"op": "update", "table": "Port_Binding", "where": where, "row": {"mac": new_mac()}}])
        time.sleep(pause)


@contextlib.contextmanager
def _simulated_agents(remote, conditions):
    """Clients that monitor as the agent does, and discard what they get. Yields their sockets."""
    readable, stopping, sockets = selectors.DefaultSelector(), threading.Event(), []
    for where in conditions:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(remote.removeprefix("unix:"))
        # The first copy of the table is left out: it is sent once, and would take gigabytes here.
        request = {"Port_Binding": [{"columns": COLUMNS, "where": where, "select": {"initial": False}}]}
        connection.sendall(
            json.dumps({"id": 0, "method": "monitor_cond", "params": ["OVN_Southbound", 0, request]}).encode()
        )
        connection.recv(4096)
        readable.register(connection, selectors.EVENT_READ)
        sockets.append(connection)

    def discard():
        while not stopping.is_set():
            for key, _ in readable.select(0.05):
                key.fileobj.recv(2**20)

    thread = threading.Thread(target=discard)
    thread.start()
    try:
        yield sockets
    finally:
        stopping.set()
        thread.join()
        for connection in sockets:
            connection.close()


def _clauses(ports):
    """Return the condition of the host that has these ports."""
    by_name = [[column, "==", name] for name, _, _ in ports for column in ("logical_port", "parent_port")]
    return by_name + [[column, "==", ports[0][2]] for column in ("chassis", "requested_chassis")]


def _by_host(ports):
    return [ports[start : start + PORTS_EACH] for start in range(0, len(ports), PORTS_EACH)]


def _life(site, client, plugger, port, datapath, is_served):
    """Write what Neutron, ovn-northd and ovn-controller do, from a port's creation to its deletion."""
    [chassis] = client.database.rows["Chassis"]
    where, here = [["_uuid", "==", ["uuid", port.id]]], as_uuid(chassis)

    def write(**operation):
        client.transact([{"table": "Port_Binding", **operation}])
        # Seconds pass between these in a cloud, so the agent must not be able to take two for one.
        time.sleep(0.15)

    ids = {"neutron:device_id": port.instance_id, "neutron:project_id": PROJECT, "neutron:cidrs": port.cidrs[0]}
    row = {"logical_port": port.id, "datapath": datapath, "tunnel_key": 30_000, "external_ids": as_map(ids)}
    write(op="insert", uuid=port.id, row={**row, "mac": f"{port.mac} {port.addresses[0]}"})
    write(op="update", where=where, row={"requested_chassis": here})
    plugger.plug([interface := interface_of(port)])
    write(op="update", where=where, row={"chassis": here, "up": True})
    wait_until(lambda: site.is_ready(port) == is_served, "the port to be served")
    site.host.vsctl("del-port", interface["name"])
    write(op="update", where=where, row={"chassis": ["set", []], "up": False})
    write(op="delete", where=where)


def _life_cost(site, client, plugger, networks, is_served=True):
    """Return the server's CPU time for one port's life."""
    server, datapaths = [site.cloud.ovn.sb_server.pid], {}
    for network in networks:
        where = [["logical_port", "==", network.metadata_port_id]]
        [found] = client.database.transact([{"op": "select", "table": "Port_Binding", "where": where}])
        datapaths[network.id] = found["rows"][0]["datapath"]
    settle(machine_cpu)
    before = cpu_seconds(server)
    for network in networks:
        _life(site, client, plugger, Port(network, network.allocate()), datapaths[network.id], is_served)
    return f"{1000 * (cpu_seconds(server) - before) / len(networks):.0f} ms"


def _server_cost(ovn, client, ports):
    server = [ovn.sb_server.pid]

    def cost(work, count):
        before = cpu_seconds(server)
        work()
        client.transact([{"op": "comment", "comment": "all that came before is done"}])
        return (cpu_seconds(server) - before) / count

    hosts = _by_host(ports)[:AGENTS]
    figures = [cost(lambda: _churn(client, ports), CHANGES)]
    with _simulated_agents(ovn.sb, [[True]] * AGENTS):
        figures.append(cost(lambda: _churn(client, ports), CHANGES))
    with _simulated_agents(ovn.sb, map(_clauses, hosts)) as sockets:
        figures.append(cost(lambda: _churn(client, ports), CHANGES))

        def change_conditions():
            for connection, own in zip(sockets[:20], hosts, strict=False):
                change = {"Port_Binding": [{"where": _clauses([*own, (new_id(), None, None)])}]}
                connection.sendall(
                    json.dumps({"id": 1, "method": "monitor_cond_change", "params": [0, 1, change]}).encode()
                )
                client.transact([{"op": "comment", "comment": "one at a time"}])

        figures.append(cost(change_conditions, 20))
    where = [["datapath", "==", ["uuid", new_id()]], ["type", "==", "localport"]]
    select = {"op": "select", "table": "Port_Binding", "where": where, "columns": ["logical_port"]}
    figures.append(cost(lambda: [client.transact([select]) for _ in range(50)], 50))
    return [f"{figure * 1000:.2f} ms" for figure in figures]


def _measure(count):
    say(f"{count} ports on other hosts")
    with Lab() as lab:
        site = Deployment(lab, "ovn", InstantUpstream(lab))
        ovn = site.cloud.ovn
        plugger = Plugger(site.host)
        known, new = populate(site, plugger, LIVES, 100), [site.cloud.network() for _ in range(LIVES)]
        ovn.nbctl("--wait=sb", "sync")
        ovn.northd.stop()
        site.host.controller.stop(signal.SIGKILL)
        this_host = {"Chassis": [["name", "==", site.host.chassis]]}
        client = Client(lab, "OVN_Southbound", ovn.sb, {"Chassis": ["name"]}, this_host)
        ports = _add_remote_ports(client, count)
        start = restart_seconds(site)
        pids = site.pids()
        before, started = cpu_seconds(pids), time.monotonic()
        _churn(client, ports, pause=0.02)
        busy = (cpu_seconds(pids) - before) / (time.monotonic() - started)
        own = f"{pss_mib(pids):.0f} MiB", ms(start), f"{busy:.1%}"
        with _simulated_agents(ovn.sb, map(_clauses, _by_host(ports)[:AGENTS])):
            lives = [_life_cost(site, client, plugger, networks) for networks in (known, new)]
            site.doorstep.stop()
            lives.append(_life_cost(site, client, plugger, known, is_served=False))
        site.doorstep.configure(monitor_all=True)
        start = restart_seconds(site)
        own += f"{pss_mib(site.pids()):.0f} MiB", ms(start)
        site.doorstep.stop()
        return *own, *lives, *_server_cost(ovn, client, ports)


def run(_):
    table = Table(("Measure", "5,000 remote ports", "50,000 remote ports"))
    labels = ("Doorstep: memory (PSS)", "Doorstep: agent restart to in sync", "Doorstep: CPU while remote ports change")
    labels += ("Doorstep with `monitor_all`: memory (PSS)", "Doorstep with `monitor_all`: agent restart to in sync")
    labels += (
        "Server CPU for one port's life, on a network that the host has",
        "The same on a network that is new to it",
    )
    labels += ("The same with no agent on the host",)
    labels += ("Server CPU for one port change, no agents", f"The same, {AGENTS} agents with `monitor_all`")
    labels += (f"The same, {AGENTS} agents with conditions", "Server CPU for one change of an agent's condition")
    labels += ("Server CPU for one search for a metadata port",)
    for row in zip(labels, _measure(5000), _measure(50_000), strict=True):
        table.add(*row)
    return table
