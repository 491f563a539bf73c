"""Read configuration files into Settings, with errors that name the file, line and key."""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from oslo_config import cfg

from doorstep.common import syscalls
from doorstep.common.config.options import OPTIONS
from doorstep.common.config.settings import Limits, Nova, Rate, Settings, Southbound, Timeouts
from doorstep.common.errors import InputError
from doorstep.common.model import policy, text
from doorstep.common.model.channels import Endpoint, parse_endpoint, parse_host

DEFAULT_FILE = Path("/etc/doorstep/doorstep.conf")
DEFAULT_FOLDER = Path("/etc/doorstep/doorstep.conf.d")
MAX_BYTES = 2**20
MAX_LINE_LENGTH = 16384
MAX_OPTIONS = 5000
# Each $ can multiply the length of a value, and of the values that refer to it.
MAX_REFERENCES = 16
_REPLACEMENT_SECONDS = 3.0

_NAMES = {option.name for options in OPTIONS.values() for option in options}
_SECTION = re.compile(r"\s*\[([^\]]*)\]\s*([#;].*)?")
_ASSIGNMENT = re.compile(r"\s*([\w.-]+)\s*=(.*)")
_REMOTE = re.compile(r"unix:.+|(tcp|ssl):.+:[0-9]{1,5}")
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Mention:
    """An option is set at this place."""

    file: Path
    line: int
    section: str
    key: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: [{self.section}] {self.key}"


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

    def load_with_mentions(self) -> tuple[Settings, list[Mention]]:
        for folder in self.directories:
            if not folder.is_dir():
                raise InputError(f"{folder}: --config-dir is not a folder")
        mentions: list[Mention] = []
        cleaned = [_clean(path, mentions) for path in self.paths()]
        _refuse_unknown(mentions)
        _refuse_runaway_references("".join(cleaned))
        return _settings(_Reader(_parse(cleaned), mentions)), mentions


def variable_of(section: str, key: str) -> str:
    """Return the environment variable that overrides an option, as oslo.config names it."""
    return f"OS_{section}__{key}".upper()


def _clean(path: Path, mentions: list[Mention]) -> str:
    """oslo.config takes neither a BOM, nor an indented or upper-case key, so tidy those first."""
    try:
        if path.is_fifo() and path.suffix == ".conf":
            raise InputError("it is a pipe, not a file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError("the file is larger than 1 MiB")
        lines = text.decode(data).split("\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    section, in_value = None, False
    for index, line in enumerate(lines):
        continues = in_value and line[:1].isspace() and bool(line.strip())
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {index + 1}: the line is longer than {MAX_LINE_LENGTH} characters")
        if len(mentions) > MAX_OPTIONS:
            raise InputError(f"{path}, line {index + 1}: more than {MAX_OPTIONS} options are set")
        if (header := _SECTION.fullmatch(line)) and (name := header[1].strip().lower()):
            section, in_value = "DEFAULT" if name == "default" else name, False
            lines[index] = f"[{section}]"
        elif not line.strip() or line.lstrip()[0] in "#;":
            lines[index], in_value = "", False
        elif pair := _ASSIGNMENT.fullmatch(line) or re.fullmatch(r"([\w.-]+)\s*:(.*)", line):
            if section is None:
                raise InputError(f"{path}, line {index + 1}: an option comes before any [section]")
            mentions.append(Mention(path, index + 1, section, pair[1].lower()))
            # oslo.config would fetch what config_source names, and hold up the agent meanwhile.
            key = "unused" if pair[1].lower() == "config_source" else pair[1].lower()
            lines[index], in_value = f"{key} ={pair[2]}", True
        elif not continues:
            # The line itself is not shown: it may hold a secret.
            raise InputError(f"{path}, line {index + 1}: expected [section] or key = value")
    return "\n".join(lines) + "\n"


def _refuse_unknown(mentions: Sequence[Mention]) -> None:
    """Refuse unknown keys in our own sections only, since the others belong to Neutron too."""
    homes = {option.name: section for section, options in OPTIONS.items() for option in options}
    for mention in mentions:
        home = homes.get(mention.key)
        if mention.section in ("doorstep", "metadata_policy") and home != mention.section:
            hint = f"; it belongs in [{home}]" if home else text.suggestion(mention.key, homes)
            raise InputError(f"{mention} is unknown{hint}")


def _refuse_runaway_references(content: str) -> None:
    values = re.findall(rf"^(?:{'|'.join(_NAMES)}) =(.*(?:\n[ \t].*)*)", content, re.MULTILINE)
    if sum(len(re.findall(r"\$[{\w]", value.replace("$$", ""))) for value in values) > MAX_REFERENCES:
        raise InputError(
            f"the options refer to each other with $ more than {MAX_REFERENCES} times; write $$ for a dollar"
        )
    if any(len(value) > MAX_LINE_LENGTH for value in values):
        raise InputError(f"an option's value is longer than {MAX_LINE_LENGTH} characters")


def _parse(contents: Sequence[str]) -> Any:
    logging.getLogger("oslo_config").setLevel(logging.CRITICAL)
    parsed = cfg.ConfigOpts()
    for section, options in OPTIONS.items():
        parsed.register_opts(options, group=None if section == "DEFAULT" else section)
    with ExitStack() as stack:
        arguments = []
        for content in contents:
            file = stack.enter_context(open(syscalls.memfd_create("config"), "w", encoding="utf-8"))
            file.write(content)
            file.flush()
            arguments += ["--config-file", f"/proc/self/fd/{file.fileno()}"]
        parsed(arguments, "doorstep", default_config_files=[], default_config_dirs=[], use_env=True)
    return parsed


class _Reader:
    def __init__(self, parsed: Any, mentions: Sequence[Mention]) -> None:
        self._parsed = parsed
        self._mentions = {(mention.section, mention.key): mention for mention in mentions}

    def error(self, section: str, key: str, cause: object) -> InputError:
        if (variable := variable_of(section, key)) in os.environ:
            return InputError(f"the variable {variable}: {cause}")
        return InputError(f"{self._mentions.get((section, key), f'[{section}] {key}')}: {cause}")

    def raw(self, section: str, key: str) -> Any:
        try:
            return (self._parsed if section == "DEFAULT" else self._parsed[section])[key]
        except cfg.NoSuchOptError:
            raise self.error(section, key, "a $ refers to an unknown option; write $$ for a dollar") from None
        except (ValueError, cfg.Error, RecursionError) as error:
            cause = str(error).rpartition("is not valid: ")[2].splitlines()[0]
            raise self.error(section, key, cause) from None

    def optional(self, section: str, key: str, convert: Callable[[Any], Value]) -> Value | None:
        value = self.raw(section, key)
        try:
            return convert(value) if value else None
        except InputError as error:
            raise self.error(section, key, error) from None

    def required(self, section: str, key: str, convert: Callable[[Any], Value]) -> Value:
        value = self.optional(section, key, convert)
        if value is None:
            raise self.error(section, key, "must not be empty")
        return value


def _path(value: str) -> Path:
    if "\0" in value:
        raise InputError("is not a path")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _one_of(*choices: str) -> Callable[[str], str]:
    def choose(value: str) -> str:
        if value.lower() not in choices:
            raise InputError(f"must be {' or '.join(choices)}, not {text.shown(value)}")
        return value.lower()

    return choose


def _remote(value: str) -> str:
    if not _REMOTE.fullmatch(value):
        raise InputError(f"{text.shown(value)} must be unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT")
    return value


def _listen(value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not host or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise InputError(f"{text.shown(value)} must be HOST:PORT")
    return host.strip("[]"), int(port)


def _nova(read: _Reader) -> Nova:
    port = read.required("DEFAULT", "nova_metadata_port", int)
    endpoints = read.optional(
        "doorstep", "nova_endpoints", lambda items: tuple(parse_endpoint(i, port) for i in items if i)
    ) or (Endpoint(read.required("DEFAULT", "nova_metadata_host", lambda h: parse_host(h.strip("[]"))), port),)
    return Nova(
        endpoints=tuple(dict.fromkeys(endpoints)),
        secret=read.raw("DEFAULT", "metadata_proxy_shared_secret") or "",
        second_secret=read.raw("doorstep", "second_shared_secret") or None,
        tls=read.required("DEFAULT", "nova_metadata_protocol", _one_of("http", "https")) == "https",
        insecure=read.raw("DEFAULT", "nova_metadata_insecure"),
        ca_file=read.optional("DEFAULT", "auth_ca_cert", _path),
        client_cert=read.optional("DEFAULT", "nova_client_cert", _path),
        client_key=read.optional("DEFAULT", "nova_client_priv_key", _path),
        server_name=read.optional("doorstep", "nova_tls_server_name", parse_host),
        concurrency=_number(read, "doorstep", "nova_concurrency"),
        check_interval=_number(read, "doorstep", "nova_check_interval"),
    )


def _number(read: _Reader, section: str, key: str) -> int:
    value = read.raw(section, key)
    if value is None:
        raise read.error(section, key, "must be a number")
    return int(value)


def _limits(read: _Reader) -> Limits:
    per_second = _number(read, "doorstep", "requests_per_second")
    rates = [Rate(per_second, 1)] if per_second else []
    stock = "metadata_rate_limiting"
    if read.raw(stock, "rate_limit_enabled"):
        rates += [
            Rate(
                _number(read, stock, f"{kind}_query_rate_limit"),
                _number(read, stock, f"{kind}_window_duration"),
            )
            for kind in ("base", "burst")
        ]
    return Limits(
        rates=tuple(rates),
        connections=_number(read, "doorstep", "connections_per_port"),
        long_polls=_number(read, "doorstep", "long_polls_per_port"),
        channel_connections=_number(read, "doorstep", "channel_connections_per_port"),
        channel_connections_per_second=_number(read, "doorstep", "channel_connections_per_second"),
        access_log_lines=_number(read, "doorstep", "access_log_lines_per_second"),
        udp_flows=_number(read, "doorstep", "udp_flows_per_port"),
        host_connections=_number(read, "doorstep", "max_connections"),
    )


def _southbound(read: _Reader) -> Southbound:
    remotes = read.optional("ovn", "ovn_sb_connection", lambda items: tuple(_remote(i) for i in items if i))
    return Southbound(
        remotes=remotes or (),
        private_key=read.optional("ovn", "ovn_sb_private_key", _path),
        certificate=read.optional("ovn", "ovn_sb_certificate", _path),
        ca_file=read.optional("ovn", "ovn_sb_ca_cert", _path),
        probe_interval=_number(read, "ovn", "ovsdb_probe_interval"),
        monitor_all=read.raw("doorstep", "monitor_all"),
        report_liveness=read.raw("doorstep", "report_liveness"),
    )


def _policy(read: _Reader) -> policy.Overrides:
    values = {key: read.required("metadata_policy", key, partial(policy.parse_value, key)) for key in policy.KEYS}
    return tuple(sorted(pair for pair in values.items() if pair[1] != getattr(policy.Policy(), pair[0])))


def _settings(read: _Reader) -> Settings:
    ovsdb = read.optional("ovs", "ovsdb_connection", _remote)
    beside_socket = Path(ovsdb[5:]).parent if ovsdb and ovsdb.startswith("unix:/") else None
    rundir = (
        read.optional("doorstep", "ovs_rundir", _path)
        or os.environ.get("OVS_RUNDIR")
        or beside_socket
        or "/var/run/openvswitch"
    )
    timeouts = {name: _number(read, "metadata_haproxy", f"timeout_{name}") for name in Timeouts.__slots__}
    return Settings(
        state_path=read.required("DEFAULT", "state_path", _path),
        debug=read.raw("DEFAULT", "debug"),
        driver=read.optional("doorstep", "driver", _one_of("ovn", "ovs")),
        ovsdb=ovsdb or f"unix:{rundir}/db.sock",
        ovs_rundir=Path(rundir),
        southbound=_southbound(read),
        nova=_nova(read),
        timeouts=Timeouts(**timeouts),
        limits=_limits(read),
        metadata_dir=read.optional("doorstep", "metadata_dir", _path),
        channels_file=read.optional("doorstep", "channels_file", _path),
        secrets_dir=read.required("doorstep", "secrets_dir", _path),
        trunk_links=read.raw("doorstep", "trunk_links"),
        subports_inherit=read.required("doorstep", "subport_identity", _one_of("none", "parent")) == "parent",
        proxy_threads=_number(read, "doorstep", "proxy_threads"),
        manage_services=read.raw("doorstep", "manage_services"),
        user=read.optional("doorstep", "user", str),
        metrics_listen=read.optional("doorstep", "metrics_listen", _listen),
        access_log=read.optional("doorstep", "access_log", _path),
        policy=_policy(read),
        aliases=read.optional("metadata_policy", "aliases", policy.parse_aliases) or (),
    )
