"""A small real cloud, and what a tenant and Nova do in it."""

import contextlib
import functools
import itertools
import json
import socket
import socketserver
import threading
from dataclasses import dataclass

from doorstep.common.contracts import records
from lab.agent import Doorstep
from lab.guest import Guest
from lab.host import Host
from lab.openstack.neutron import Neutron
from lab.openstack.nova import Instance, Nova
from lab.openstack.ovs_agent import OvsAgent, plug
from lab.ovn import OvnCentral
from lab.system import wait_until

CHANNEL = "external_service_channel"
OPEN = "external_service_channels"
_numbers = itertools.count(2000)


@dataclass
class Vm:
    instance: Instance
    port: dict
    guest: Guest
    switch_port: str

    def document(self, path, **options):
        answer = self.guest.request(path, timeout=60, **options)
        assert answer.status == 200, answer.text
        return json.loads(answer.body)

    def identity(self, **options):
        return self.document("/openstack/latest/meta_data.json", **options)["uuid"]


class Cloud:
    """Neutron on one driver. Nova, a host and Doorstep on that host start when first used."""

    def __init__(self, lab, driver, channels=True, sections=None):
        self.lab = lab
        self.ovn = OvnCentral(lab) if driver == "ovn" else None
        self.neutron = Neutron(lab, self.ovn, channels, sections)
        self.admin = self.neutron.admin
        self.agents = {}

    @functools.cached_property
    def nova(self):
        return Nova(self.lab, self.neutron, cache_seconds=0)

    @functools.cached_property
    def host(self):
        return self.add_host()

    @functools.cached_property
    def doorstep(self):
        return self.add_doorstep(self.host)

    def add_host(self, sections=None, **agent_options):
        host = Host(self.lab, self.ovn)
        if not self.ovn:
            sections = sections or {}
            sections.setdefault("agent", {}).update(polling_interval=1, report_interval=3)
            # A busy test machine must not turn a slow answer into a report that was not held.
            sections.setdefault("doorstep_extension", {"ready_timeout": 30})
            self.agents[host] = OvsAgent(host, self.neutron, sections=sections, **agent_options)
        return host

    def add_doorstep(self, host):
        channels_file = host.directory / "channels.toml"
        channels_file.write_text("[channels]\n")
        return Doorstep(host, self.nova, self.ovn, channels_file=channels_file)

    def channel(self, **fields):
        number = next(_numbers)
        usual = {"name": f"channel-{number}", "protocol": "tcp", "port": number, "backends": ["192.0.2.7:80"]}
        return self.admin.create(CHANNEL, **usual | fields)

    def boot(self, tenant, network=None, port=None, host=None, instance=None, via=None, hybrid=False, **data):
        """Plug a guest in, and return when Nova would let it run."""
        host = host or self.host
        port = port or tenant.create("port", network_id=network["id"])
        instance = instance or self.nova.add_instance(project_id=tenant.project_id, **data)
        port = self.neutron.bind(port, host, instance.id)
        guest = Guest(host, port["mac_address"], tenant.cidrs(port), via)
        switch_port = plug(guest, port, hybrid=hybrid)
        self.neutron.wait_active(port)
        if self.ovn:
            # On OVN nothing makes a port's status wait for its metadata.
            self.doorstep.wait_ready(port["id"])
        return Vm(instance, port, guest, switch_port)


def stored(run, table, row, column, key):
    """One key of a map in OVSDB, or None. `run` is a host's vsctl, or OVN's nbctl or sbctl."""
    value = run("--if-exists", "get", table, row, f'{column}:"{key}"')
    return (json.loads(value) if value.startswith('"') else value) or None


def facts_of(host, switch_port):
    encoded = stored(host.vsctl, "Port", switch_port, "external_ids", records.FACTS_KEY)
    return encoded and records.decode_facts(encoded)


def eventually(read, expected, timeout=60):
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: read() == expected, "the expected value", timeout, interval=0.05)
    found = read()
    assert found == expected, f"waited {timeout} s for {expected!r}, but have {found!r}"


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(4096):
                self.request.sendall(self.server.label + data)


def echo_backend(lab, label=b""):
    """A TCP server that repeats what it is sent, after its label. Returns its HOST:PORT."""
    server = socketserver.ThreadingTCPServer((lab.address, 0), _Echo)
    server.daemon_threads, server.label = True, label
    threading.Thread(target=server.serve_forever, daemon=True).start()
    lab.on_close(lambda: (server.shutdown(), server.server_close()))
    return f"{lab.address}:{server.server_address[1]}"


def echo(guest, channel, **options):
    """What comes back for "hello" on a new connection: nothing, where the channel is closed."""
    try:
        with guest.connect(channel["port"], timeout=2, **options) as connection:
            connection.sendall(b"hello")
            return connection.recv(100)
    except OSError:
        return b""


def is_cut(connection, timeout=60):
    connection.settimeout(timeout)
    try:
        return connection.recv(1, socket.MSG_PEEK) == b""
    except ConnectionResetError:
        return True
    except TimeoutError:
        return False
