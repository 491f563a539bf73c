"""A lab: a management network that joins hosts to the services beside them."""

import itertools
import shutil
import socket
import tempfile
from pathlib import Path
from typing import ClassVar

from lab import seal
from lab.system import Daemon, ip, kill, processes_in, run, wait_until

_numbers, _ports = itertools.count(1), itertools.count(20000)


class Lab:
    """Owns everything made through it. Several can exist at once.

    Services (Nova, Neutron, the OVN databases, channel backends) run in the seal's own namespace
    and listen on `address`. Hosts reach them over the management bridge; guests cannot.
    """

    # All that have not been closed.
    open: ClassVar[list] = []

    def __init__(self):
        seal.require()
        self.number = next(_numbers)
        self.directory = Path(tempfile.mkdtemp(prefix=f"l{self.number}-", dir=seal.SCRATCH))
        self.directory.chmod(0o755)
        self._prefix = f"198.18.{self.number}."
        self.address = self._prefix + "1"
        self._bridge = f"mgmt{self.number}"
        self._members = itertools.count(2)
        self._serials = itertools.count(1)
        self._daemons = []
        self._namespaces = []
        self._closers = []
        ip(
            f"link add {self._bridge} type bridge",
            f"address add {self.address}/24 dev {self._bridge}",
            f"link set {self._bridge} up",
        )
        self.open.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def unique(self, prefix):
        """A name that no other in the seal has, short enough for an interface."""
        return f"{prefix}{self.number}x{next(self._serials)}"

    def folder(self, name):
        path = self.directory / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def free_port(self):
        """No connection in the seal takes a port from this range, and none is given out twice."""
        return next(_ports)

    def is_listening(self, port):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, port)) == 0

    def daemon(self, name, *command, **options):
        daemon = Daemon(*command, log=self.directory / f"{name}.log", **options)
        self._daemons.append(daemon)
        return daemon

    def on_close(self, action):
        self._closers.append(action)

    def add_namespace(self, prefix):
        name = self.unique(prefix)
        run("ip", "netns", "add", name)
        self._namespaces.append(name)
        ip("link set lo up", namespace=name)
        return name

    def remove_namespace(self, name):
        def emptied():
            processes = processes_in(name)
            for pid in processes:
                kill(pid)
            return not processes

        wait_until(emptied, f"the processes in {name} to end")
        run("ip", "netns", "delete", name)
        self._namespaces.remove(name)

    def join(self, namespace):
        """Cable a namespace to the management bridge, and return its address."""
        address = self._prefix + str(next(self._members))
        ip(
            f"link add m-{namespace} type veth peer name mgmt netns {namespace}",
            f"link set m-{namespace} master {self._bridge} up",
        )
        ip(f"address add {address}/24 dev mgmt", "link set mgmt up", namespace=namespace)
        return address

    def close(self):
        self.open.remove(self)
        for action in reversed(self._closers):
            action()
        for daemon in reversed(self._daemons):
            daemon.stop()
        for name in self._namespaces[::-1]:
            self.remove_namespace(name)
        ip(f"link delete {self._bridge}")
        shutil.rmtree(self.directory, ignore_errors=True)
