"""Turn the configuration files into Settings."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from doorstep.common.config.options import OPTIONS
from doorstep.common.config.reader import Mention, Options, Reader, as_listen, as_origin, as_path, one_of, read_files
from doorstep.common.config.settings import Inbound, Issuer, Limits, Nova, Rate, Settings, Southbound, Timeouts
from doorstep.common.errors import InputError
from doorstep.common.model import policy, text
from doorstep.common.model.channel_parser import parse_endpoint, parse_host
from doorstep.common.model.channels import Endpoint

DEFAULT_FILE = Path("/etc/doorstep/doorstep.conf")
DEFAULT_FOLDER = Path("/etc/doorstep/doorstep.conf.d")
_REPLACEMENT_SECONDS = 3.0

_REMOTE = re.compile(r"unix:.+|(tcp|ssl):.+:[0-9]{1,5}")


@dataclass(frozen=True, slots=True)
class ConfigSource:
    """These are the --config-file and --config-dir arguments. Later files win, and folders follow files."""

    files: Sequence[Path] = ()
    directories: Sequence[Path] = ()

    def paths(self) -> list[Path]:
        if not self.files and not self.directories:
            return [*([DEFAULT_FILE] if DEFAULT_FILE.exists() else []), *sorted(DEFAULT_FOLDER.glob("*.conf"))]
        return [*self.files, *(path for folder in self.directories for path in sorted(folder.glob("*.conf")))]

    def with_content(self) -> set[Path]:
        """Return the files that are there and not empty."""
        found = set()
        for path in self.paths():
            with suppress(OSError):
                if os.path.getsize(path):
                    found.add(path)
        return found

    def wait_for_content(self) -> None:
        deadline = time.monotonic() + _REPLACEMENT_SECONDS
        while len(self.with_content()) < max(len(self.paths()), 1) and time.monotonic() < deadline:
            time.sleep(0.05)

    def load(self) -> Settings:
        return self.load_with_mentions()[0]

    def load_with_mentions(self) -> tuple[Settings, Sequence[Mention]]:
        read = self.read(OPTIONS)
        return _settings(read), read.mentions

    def read(self, known: Options) -> Reader:
        for folder in self.directories:
            if not folder.is_dir():
                raise InputError(f"{folder}: --config-dir is not a folder")
        return read_files(self.paths(), known)


def _remote(value: str) -> str:
    if not _REMOTE.fullmatch(value):
        raise InputError(f"{text.shown(value)} must be unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT")
    return value


def _nova(read: Reader) -> Nova:
    port = read.required("DEFAULT", "nova_metadata_port", int)
    endpoints = read.optional(
        "doorstep", "nova_endpoints", lambda items: tuple(parse_endpoint(i, port) for i in items if i)
    ) or (Endpoint(read.required("DEFAULT", "nova_metadata_host", lambda h: parse_host(h.strip("[]"))), port),)
    return Nova(
        endpoints=tuple(dict.fromkeys(endpoints)),
        secret=read.raw("DEFAULT", "metadata_proxy_shared_secret") or "",
        second_secret=read.raw("doorstep", "second_shared_secret") or None,
        tls=read.required("DEFAULT", "nova_metadata_protocol", one_of("http", "https")) == "https",
        insecure=read.raw("DEFAULT", "nova_metadata_insecure"),
        ca_file=read.optional("DEFAULT", "auth_ca_cert", as_path),
        client_cert=read.optional("DEFAULT", "nova_client_cert", as_path),
        client_key=read.optional("DEFAULT", "nova_client_priv_key", as_path),
        server_name=read.optional("doorstep", "nova_tls_server_name", parse_host),
        concurrency=read.number("doorstep", "nova_concurrency"),
        check_interval=read.optional("doorstep", "nova_check_interval", int),
    )


def _limits(read: Reader) -> Limits:
    per_second = read.number("doorstep", "requests_per_second")
    rates = [Rate(per_second, 1)] if per_second else []
    stock = "metadata_rate_limiting"
    if read.raw(stock, "rate_limit_enabled"):
        rates += [
            Rate(
                read.number(stock, f"{kind}_query_rate_limit"),
                read.number(stock, f"{kind}_window_duration"),
            )
            for kind in ("base", "burst")
        ]
    return Limits(
        rates=tuple(rates),
        connections=read.number("doorstep", "connections_per_port"),
        long_polls=read.number("doorstep", "long_polls_per_port"),
        channel_connections=read.number("doorstep", "channel_connections_per_port"),
        channel_connections_per_second=read.number("doorstep", "channel_connections_per_second"),
        access_log_lines=read.number("doorstep", "access_log_lines_per_second"),
        udp_flows=read.number("doorstep", "udp_flows_per_port"),
        host_connections=read.number("doorstep", "max_connections"),
    )


def _southbound(read: Reader) -> Southbound:
    remotes = read.optional("ovn", "ovn_sb_connection", lambda items: tuple(_remote(i) for i in items if i))
    return Southbound(
        remotes=remotes or (),
        private_key=read.optional("ovn", "ovn_sb_private_key", as_path),
        certificate=read.optional("ovn", "ovn_sb_certificate", as_path),
        ca_file=read.optional("ovn", "ovn_sb_ca_cert", as_path),
        probe_interval=read.number("ovn", "ovsdb_probe_interval"),
        monitor_all=read.raw("doorstep", "monitor_all"),
        report_liveness=read.raw("doorstep", "report_liveness"),
    )


def _policy(read: Reader) -> policy.Overrides:
    values = {key: read.required("metadata_policy", key, partial(policy.parse_value, key)) for key in policy.KEYS}
    return tuple(sorted(pair for pair in values.items() if pair[1] != getattr(policy.Policy(), pair[0])))


def _own_key(read: Reader, section: str, name: str) -> Path:
    file = read.required(section, name, as_path)
    secrets_dir = os.path.realpath(read.required("doorstep", "secrets_dir", as_path))
    if any(path.is_relative_to(secrets_dir) for path in (file, Path(os.path.realpath(file)))):
        cause = "must not be in [doorstep] secrets_dir, whose files an admin of the channels API can read"
        raise read.error(section, name, cause)
    return file


def _inbound(read: Reader) -> Inbound | None:
    if (listen := read.optional("inbound", "listen", as_listen)) is None:
        return None
    if not read.optional("doorstep", "access_log", as_path):
        raise read.error("inbound", "listen", "needs [doorstep] access_log, where each caller is logged")
    return Inbound(listen, _own_key(read, "inbound", "certificate"), read.required("inbound", "callers_ca", as_path))


def _issuer(read: Reader) -> Issuer | None:
    if (endpoint := read.optional("identity", "issuer", as_origin)) is None:
        return None
    certificate = _own_key(read, "identity", "host_certificate")
    ca_file = read.optional("identity", "issuer_ca", as_path)
    return Issuer(endpoint, ca_file, certificate, read.number("identity", "tokens_per_minute"))


def _settings(read: Reader) -> Settings:
    ovsdb = read.optional("ovs", "ovsdb_connection", _remote)
    beside_socket = Path(ovsdb[5:]).parent if ovsdb and ovsdb.startswith("unix:/") else None
    rundir = (
        read.optional("doorstep", "ovs_rundir", as_path)
        or os.environ.get("OVS_RUNDIR")
        or beside_socket
        or "/var/run/openvswitch"
    )
    timeouts = {name: read.number("metadata_haproxy", f"timeout_{name}") for name in Timeouts.__slots__}
    return Settings(
        state_path=read.required("DEFAULT", "state_path", as_path),
        debug=read.raw("DEFAULT", "debug"),
        driver=read.optional("doorstep", "driver", one_of("ovn", "ovs")),
        ovsdb=ovsdb or f"unix:{rundir}/db.sock",
        ovs_rundir=Path(rundir),
        southbound=_southbound(read),
        nova=_nova(read),
        timeouts=Timeouts(**timeouts),
        limits=_limits(read),
        metadata_dir=read.optional("doorstep", "metadata_dir", as_path),
        channels_file=read.optional("doorstep", "channels_file", as_path),
        secrets_dir=read.required("doorstep", "secrets_dir", as_path),
        trunk_links=read.raw("doorstep", "trunk_links"),
        subports_inherit=read.required("doorstep", "subport_identity", one_of("none", "parent")) == "parent",
        proxy_threads=read.number("doorstep", "proxy_threads"),
        manage_services=read.raw("doorstep", "manage_services"),
        user=read.optional("doorstep", "user", str),
        metrics_listen=read.optional("doorstep", "metrics_listen", as_listen),
        access_log=read.optional("doorstep", "access_log", as_path),
        issuer=_issuer(read),
        inbound=_inbound(read),
        policy=_policy(read),
        enforced=read.optional("metadata_policy", "enforced", policy.parse_keys) or (),
        aliases=read.optional("metadata_policy", "aliases", policy.parse_aliases) or (),
        audit=read.raw("metadata_policy", "audit"),
    )
