"""Nova's metadata API as Kolla-Ansible builds it: uWSGI on each controller, one memcached, and a balancer."""

import socket

from lab.openstack.nova import Nova
from lab.openstack.venvs import NOVA
from lab.services.servers import Server

_CONTROLLERS = 2
_BALANCER = """
global
    maxconn 2000
listen nova
    mode http
    bind {address}:{port}
    balance roundrobin
    option redispatch
    option httpchk GET /
    timeout connect 10s
    timeout client 1m
    timeout server 1m
    timeout check 10s
    default-server check inter 2s rise 2 fall 5
"""


class KollaNova(Nova):
    """Each worker has one thread, and closes the connection after each answer."""

    def __init__(self, lab, neutron, workers):
        def memcached(_folder, port):
            return "memcached", "--user=nobody", f"--listen={lab.address}", f"--port={port}"

        self._cache = Server(lab, "memcached", memcached).wait()
        cache = {"enabled": True, "backend": "oslo_cache.memcache_pool", "memcache_servers": self._cache}
        super().__init__(lab, neutron, workers, sections={"cache": cache})

    def empty_cache(self):
        with socket.create_connection((self._cache.address, self._cache.port), 10) as connection:
            connection.sendall(b"flush_all\r\n")
            if connection.recv(100) != b"OK\r\n":
                raise RuntimeError("memcached was not emptied")

    def _serve(self, workers, env):
        words = "--master", "--die-on-term", "--lazy-apps", "--thunder-lock", "--enable-threads", "--buffer-size=65535"
        words += f"--processes={workers // _CONTROLLERS}", "--add-header=Connection: close", "--socket-timeout=30"
        words += f"--virtualenv={NOVA.path}", "--module=lab_nova_wsgi", *self.access_log.uwsgi_options
        config = _BALANCER.format(address=self.address, port=self.port)
        ports = [self.lab.free_port() for _ in range(_CONTROLLERS)]
        daemons = [
            self.lab.daemon(
                f"uwsgi{port}",
                "uwsgi_python3",
                "--plugins=corerouter,http,logfile",
                f"--http={self.address}:{port}",
                *words,
                env=env,
            )
            for port in ports
        ]
        for port, daemon in zip(ports, daemons, strict=True):
            daemon.wait_until(
                lambda each=daemon: each.output().count("ready in") == workers // _CONTROLLERS, "Nova", 180
            )
            config += f"    server controller{port} {self.address}:{port}\n"
        (file := self.directory / "balancer.cfg").write_text(config)
        return self.lab.daemon(self.directory.name, "haproxy", "-f", file)
