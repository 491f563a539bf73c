"""Nova's real metadata API, on SQLite."""

import base64
import hashlib
import hmac
import http.client
import http.server
import ipaddress
import json
import shutil
import signal
import subprocess
import threading
import uuid
from dataclasses import dataclass

from lab.agent import SECRET, write_ini
from lab.guest import Answer
from lab.openstack.access_log import AccessLog
from lab.openstack.venvs import INSIDE, NOVA
from lab.system import kill, run


@dataclass(frozen=True)
class Instance:
    id: str
    project_id: str
    name: str


class Nova:
    """Nova asks `neutron` for security groups; without one, it is told that there are none.

    `cache_seconds` is Nova's own cache of each instance. With `wait=False`, call `wait` before use.
    """

    def __init__(self, lab, neutron=None, workers=1, cache_seconds=15, wait=True, sections=None):
        self.lab = lab
        self.address, self.port = lab.address, lab.free_port()
        self.directory = lab.folder(lab.unique("nova"))
        self._neutron_url = neutron.url if neutron else _serve_empty_neutron(lab)
        self._cache_seconds, self._neutron_options, self._more_sections = cache_seconds, {}, sections or {}
        shutil.copytree(NOVA.cached("databases", self._migrate), self.directory, dirs_exist_ok=True)
        config_file = self._configure(self.directory)
        self.access_log = AccessLog(self.directory)
        self.server = self._serve(workers, NOVA.env | {"OS_NOVA_CONFIG_DIR": str(self.directory)})
        self._seeder = self._start_seeder(config_file)
        if wait:
            self.wait()

    def wait(self):
        self.server.wait_until(lambda: self.lab.is_listening(self.port), "Nova to listen", 180)
        if self._request("GET", "/", None, {}).status != 200:
            raise RuntimeError(f"Nova does not answer:\n{self.server.output()[-4000:]}")

    def reconfigure(self, **options):
        """Change Nova's [neutron] section, and have its workers replaced. Requests wait for the new ones."""
        self._neutron_options |= options
        self._configure(self.directory)
        kill(self.server.pid, signal.SIGHUP)

    def add_instance(
        self, instance_id=None, project_id=None, name="vm", user_data=None, keys=None, metadata=None, ports=()
    ):
        """`user_data` is bytes, and `keys` maps names to public keys.

        `ports` appear in network_data.json. Each has id, mac, network_id, cidrs, and maybe mtu and dhcp.
        """
        instance = Instance(instance_id or str(uuid.uuid4()), project_id or uuid.uuid4().hex, name)
        wanted = {
            **vars(instance),
            "user_data": None if user_data is None else base64.b64encode(user_data).decode(),
            "keys": keys or {},
            "metadata": metadata or {},
            "ports": [{"mtu": 1500, **port, "addresses": _addresses(port["cidrs"])} for port in ports],
        }
        print(json.dumps(wanted), file=self._seeder.stdin, flush=True)
        if self._seeder.stdout.readline() != "ok\n":
            raise RuntimeError(f"Nova refused the instance:\n{(self.directory / 'seed.log').read_text()}")
        return instance

    def request(self, instance, path, method="GET", body=None, address=None):
        """Ask Nova directly, as a proxy would for a guest with that `address`."""
        headers = {
            "X-Instance-ID": instance.id,
            "X-Tenant-ID": instance.project_id,
            "X-Instance-ID-Signature": hmac.new(SECRET.encode(), instance.id.encode(), hashlib.sha256).hexdigest(),
        }
        return self._request(method, path, body, headers | ({"X-Forwarded-For": address} if address else {}))

    def _request(self, method, path, body, headers):
        client = http.client.HTTPConnection(self.address, self.port, timeout=180)
        try:
            client.request(method, path, body, headers)
            response = client.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            client.close()

    def _serve(self, workers, env):
        words = f"--bind={self.address}:{self.port}", f"--workers={workers}", "--threads=4", "--timeout=300"
        words += "--no-control-socket", *self.access_log.options, "lab_nova_wsgi:application"
        return self.lab.daemon(self.directory.name, NOVA.program("gunicorn"), *words, env=env)

    def _configure(self, directory):
        shutil.copy(NOVA.path / "etc/nova/api-paste.ini", directory)
        sections = {
            "DEFAULT": {"transport_url": "fake:/", "state_path": directory},
            "api": {"local_metadata_per_cell": True, "metadata_cache_expiration": self._cache_seconds},
            "database": {"connection": f"sqlite:///{directory}/main.db"},
            "api_database": {"connection": f"sqlite:///{directory}/api.db"},
            "neutron": {
                "service_metadata_proxy": True,
                "metadata_proxy_shared_secret": SECRET,
                "auth_type": "none",
                "endpoint_override": self._neutron_url,
                **self._neutron_options,
            },
        }
        write_ini(directory / "nova.conf", sections | self._more_sections)
        return directory / "nova.conf"

    def _migrate(self, directory):
        manage = NOVA.program("nova-manage"), "--config-file", self._configure(directory)
        run(*manage, "api_db", "sync", env=NOVA.env, timeout=300)
        run(*manage, "db", "sync", "--local_cell", env=NOVA.env, timeout=300)

    def _start_seeder(self, config_file):
        # It stays up because importing Nova takes seconds.
        with open(self.directory / "seed.log", "wb") as log:
            seeder = subprocess.Popen(
                [NOVA.program("python"), INSIDE / "lab_nova_seed.py", "--config-file", config_file],
                env=NOVA.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.lab.on_close(lambda: (seeder.kill(), seeder.communicate()))
        return seeder


def _addresses(cidrs):
    return [(str(each.ip), str(each.network)) for each in map(ipaddress.ip_interface, cidrs)]


class _EmptyNeutron(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = b'{"ports": [], "security_groups": []}'
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _serve_empty_neutron(lab):
    server = http.server.ThreadingHTTPServer((lab.address, 0), _EmptyNeutron)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    lab.on_close(lambda: (server.shutdown(), server.server_close()))
    return f"http://{lab.address}:{server.server_port}"
