"""A real Keystone, on SQLite. It needs no other service."""

import base64
import functools
import os
import secrets
import shutil
from dataclasses import dataclass, field

from lab.agent import write_ini
from lab.openstack.venvs import KEYSTONE
from lab.openstack.wsgi import PATIENCE, Api
from lab.system import run

REGION = "RegionOne"


@dataclass(frozen=True)
class Account:
    """A user and its project, both in the default domain."""

    auth_url: str
    username: str
    project_name: str
    password: str = field(default_factory=lambda: secrets.token_hex(12), repr=False)

    @property
    def options(self):
        """As a service's configuration file has them."""
        return {"auth_type": "password", **vars(self), "user_domain_id": "default", "project_domain_id": "default"}

    @property
    def env(self):
        """As the `openstack` command reads them."""
        return {f"OS_{name.upper()}": value for name, value in self.options.items()}


class Keystone:
    """`sections` are added to its configuration. With `wait=False`, call `wait` before use."""

    def __init__(self, lab, port=5000, sections=None, wait=True):
        self.directory = lab.folder(lab.unique("keystone"))
        self.url = f"http://{lab.address}:{port}/v3"
        self.admin = Account(self.url, "admin", "admin")
        shutil.copytree(KEYSTONE.cached("database", self._migrate), self.directory, dirs_exist_ok=True)
        for keys in ("tokens", "receipts", "credentials"):
            (self.directory / keys).mkdir(mode=0o700)
            (self.directory / keys / "0").write_bytes(base64.urlsafe_b64encode(os.urandom(32)))
        bootstrap = "bootstrap", f"--bootstrap-region-id={REGION}"
        urls = (f"--bootstrap-{interface}-url={self.url}" for interface in ("public", "internal"))
        self._manage(self.directory, sections, *bootstrap, *urls, OS_BOOTSTRAP_PASSWORD=self.admin.password)
        env = {"OS_KEYSTONE_CONFIG_DIR": str(self.directory)}
        # With one thread, SQLite is never found locked.
        self.api = Api(lab, self.directory.name, KEYSTONE, "keystone.wsgi.api", port, env, threads=1)
        if wait:
            self.wait()

    def wait(self):
        self.api.wait()

    def token(self, account):
        domain = {"domain": {"id": "default"}}
        user = {"name": account.username, "password": account.password, **domain}
        identity = {"methods": ["password"], "password": {"user": user}}
        request = {"auth": {"identity": identity, "scope": {"project": {"name": account.project_name, **domain}}}}
        return self.api.send("POST", "/v3/auth/tokens", request)[0]["X-Subject-Token"]

    @functools.cached_property
    def admin_token(self):
        return self.token(self.admin)

    def call(self, method, path, body=None):
        """As the admin. `path` is below /v3/."""
        return self.api.call(self.admin_token, method, f"/v3/{path}", body)

    def create(self, kind, **fields):
        return self.call("POST", f"{kind}s", {kind: fields})[kind]

    def find(self, kind, name):
        """The ID of the project, role or user with that name, or None."""
        return next((each["id"] for each in self.call("GET", f"{kind}s?name={name}")[f"{kind}s"]), None)

    def add_account(self, username, project_name, roles=("member",)):
        """The project is made if it is new."""
        account = Account(self.url, username, project_name)
        project = self.find("project", project_name) or self.create("project", name=project_name)["id"]
        user = self.create("user", name=username, password=account.password)["id"]
        for role in roles:
            self.call("PUT", f"projects/{project}/users/{user}/roles/{self.find('role', role)}")
        return account

    def add_service(self, kind, url):
        service = self.create("service", type=kind, name=kind)
        for interface in ("public", "internal"):
            self.create("endpoint", service_id=service["id"], interface=interface, url=url, region_id=REGION)

    def _migrate(self, directory):
        self._manage(directory, None, "db_sync")

    def _manage(self, directory, extra, *words, **env):
        sections = {
            "database": {"connection": f"sqlite:///{directory}/keystone.db"},
            "fernet_tokens": {"key_repository": directory / "tokens"},
            "fernet_receipts": {"key_repository": directory / "receipts"},
            "credential": {"key_repository": directory / "credentials"},
            # A token outlasts any lab.
            "token": {"expiration": 7 * 86400},
            # Both spare the processor. With one process, the cache cannot go stale.
            "identity": {"password_hash_rounds": 4},
            "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
        }
        for section, options in (extra or {}).items():
            sections.setdefault(section, {}).update(options)
        write_ini(directory / "keystone.conf", sections)
        command = KEYSTONE.program("keystone-manage"), "--config-file", directory / "keystone.conf"
        run(*command, *words, env=KEYSTONE.env | env, timeout=PATIENCE)
