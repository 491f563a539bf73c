"""Doorstep's issuer of identity tokens, with a CA for it and its hosts, and a verifier that knows only its URL."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import ssl
from pathlib import Path
from urllib.parse import urlencode

import jwt

from doorstep.common.contracts import issuance
from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory
from lab import seal
from lab.agent import COMMAND, write_ini
from lab.guest import ask_once
from lab.pki import Authority
from lab.system import run, wait_until

_NOBODY = 65534
_UNPRIVILEGED = ("setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups")


def give_name(name, address):
    """The name resolves everywhere in the seal, and nowhere else."""
    seal.require()
    hosts = seal.SCRATCH / "hosts"
    if not hosts.exists():
        shutil.copy("/etc/hosts", hosts)
        run("mount", "--bind", hosts, "/etc/hosts")
    with hosts.open("a") as file:
        file.write(f"\n{address} {name}\n")


def ask(guest, audience="vault", headers=None, **options):
    path = f"{issuance.GUEST_PATH}?{urlencode({'audience': audience})}"
    return guest.request(path, headers={"Metadata": "true", **(headers or {})}, **options)


def claim_headers(port_id, instance_id, project_id, network_id):
    headers = {issuance.PORT_HEADER: port_id, issuance.INSTANCE_HEADER: instance_id}
    return headers | {issuance.PROJECT_HEADER: project_id, issuance.NETWORK_HEADER: network_id}


class Issuer:
    """With an `account`, it asks Neutron and Nova. Otherwise it reads a placement file, which `place` fills."""

    def __init__(self, lab, account=None, start=True, address=None):
        self.lab, self.authority, self.port = lab, Authority(lab), lab.free_port()
        self.directory = lab.folder(lab.unique("issuer"))
        self.name, self.metrics_port = f"{self.directory.name}.lab.test", lab.free_port()
        self.url = f"https://{self.name}:{self.port}"
        give_name(self.name, address or lab.address)
        self.keys_dir = lab.folder(f"{self.directory.name}/keys")
        os.chown(self.keys_dir, _NOBODY, _NOBODY)
        self.config_file, self.placement_file = self.directory / "issuer.conf", self.directory / "placement.toml"
        self.sections = {"neutron": account.options, "nova": account.options} if account else {}
        self._placed = {}
        self.place()
        self.configure(
            url=self.url,
            listen=f"{lab.address}:{self.port}",
            metrics_listen=f"{lab.address}:{self.metrics_port}",
            certificate=self.certificate(self.name),
            hosts_ca=self.authority.file,
            keys_dir=self.keys_dir,
            placement_file="" if account else self.placement_file,
        )
        self.daemon = None
        if start:
            self.start()

    def start(self):
        # Python itself may be installed where only root can read it.
        may_read = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
        command = *_UNPRIVILEGED, *may_read, COMMAND, "issuer", "--config-file", self.config_file
        self.daemon = self.lab.daemon(f"{self.directory.name}-doorstep", *command)
        self.daemon.wait_until(lambda: self.lab.is_listening(self.metrics_port), "the issuer to listen")

    def stop(self):
        return self.daemon.stop(signal.SIGTERM)

    def configure(self, **options):
        self.sections.setdefault("issuer", {}).update(options)
        write_ini(self.config_file, self.sections)

    def command(self, *words):
        return run(COMMAND, "issuer", "--config-file", self.config_file, *words, check=False)

    def certificate(self, name, authority=None, is_expired=False, **details):
        """Return one file with a new certificate for the name, and its key."""
        path, authority = self.directory / f"{self.lab.unique(name or 'nameless')}.pem", authority or self.authority
        parts = authority.issue(name, **details)
        if is_expired:
            authority.expire(parts[0])
        path.write_bytes(b"".join(map(Path.read_bytes, parts)))
        return path

    def options_for(self, host_name):
        """Return what a host's [identity] section needs."""
        return {"issuer": self.url, "issuer_ca": self.authority.file, "host_certificate": self.certificate(host_name)}

    def enrol(self, doorstep, **options):
        """Return once that host's HAProxy knows the issuer."""
        doorstep.configure({"identity": self.options_for(doorstep.host.name) | options})
        haproxy = Master(StateDirectory(doorstep.state_path))

        def knows_it():
            with contextlib.suppress(HostError):
                return f" {self.port} " in haproxy.ask("@1 show servers state issuer")

        wait_until(knows_it, "the host to know the issuer", 60)

    def place(self, *ports, host=None):
        for port in ports:
            self._placed[port.instance_id] = (host or port.guest.host).name, port.project_id
        tables = [
            f'[instances."{key}"]\nhost = "{on}"\nproject_id = "{of}"\n' for key, (on, of) in self._placed.items()
        ]
        draft = self.placement_file.with_suffix(".new")
        draft.write_text("".join(["[instances]\n", *tables]))
        draft.replace(self.placement_file)

    def tls(self, certificate=None):
        context = ssl.create_default_context(cafile=self.authority.file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate:
            context.load_cert_chain(certificate)
        return context

    def connect(self, certificate=None):
        return http.client.HTTPSConnection(self.name, self.port, timeout=60, context=self.tls(certificate))

    def wait(self):
        """Wait for an issuer that something else has started at this one's address."""

        def answers():
            with contextlib.suppress(OSError):
                return self.key_set()

        wait_until(answers, "the issuer to answer", 180, 0.5)

    def get(self, path, certificate=None, headers=None):
        return ask_once(self.connect(certificate), "GET", path, headers=headers)

    def ask_as_host(self, certificate, *claim, **named):
        """This is all that root on a hypervisor can send."""
        return self.get(f"{issuance.ISSUER_PATH}?audience=vault", certificate, claim_headers(*claim, **named))

    def key_set(self):
        discovered = json.loads(self.get("/.well-known/openid-configuration").body)
        assert discovered["issuer"] == self.url
        return json.loads(self.get(discovered["jwks_uri"].removeprefix(self.url)).body)

    def verify(self, token, audience="vault", key_set=None):
        """Return the token's claims, or raise."""
        key = jwt.PyJWKSet.from_dict(key_set or self.key_set())[jwt.get_unverified_header(token)["kid"]]
        return jwt.decode(token, key.key, ["RS256"], audience=audience, issuer=self.url, leeway=5)

    def metrics(self):
        return run("curl", "--silent", "--fail", f"http://{self.lab.address}:{self.metrics_port}/metrics").stdout
