"""These are the options after validation, as plain values. `options.py` says what each means."""

from dataclasses import dataclass, field
from pathlib import Path

from doorstep.common.model.channels import Endpoint
from doorstep.common.model.policy import Overrides


@dataclass(frozen=True, slots=True)
class Nova:
    endpoints: tuple[Endpoint, ...]
    secret: str = field(repr=False)
    tls: bool
    insecure: bool
    ca_file: Path | None
    client_cert: Path | None
    client_key: Path | None
    server_name: str | None
    concurrency: int
    # Without one, the checks rest while no guest needs Nova.
    check_interval: int | None
    second_secret: str | None = field(default=None, repr=False)

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.secret, self.second_secret) if self.second_secret else (self.secret,)

    @property
    def verified_by_address(self) -> list[Endpoint]:
        """The certificates of these endpoints must list their address."""
        is_checked = self.tls and not self.insecure and not self.server_name
        return [each for each in self.endpoints if is_checked and not each.is_name]


@dataclass(frozen=True, slots=True)
class Timeouts:
    connect: int
    client: int
    server: int
    http_request: int
    http_keep_alive: int


@dataclass(frozen=True, slots=True)
class Rate:
    requests: int
    seconds: int


@dataclass(frozen=True, slots=True)
class Limits:
    # All apply at once. HAProxy can count three for one connection.
    rates: tuple[Rate, ...]
    connections: int
    long_polls: int
    channel_connections: int
    channel_connections_per_second: int
    udp_flows: int
    access_log_lines: int
    host_connections: int


@dataclass(frozen=True, slots=True)
class Southbound:
    remotes: tuple[str, ...]
    private_key: Path | None
    certificate: Path | None
    ca_file: Path | None
    probe_interval: int
    monitor_all: bool
    report_liveness: bool


@dataclass(frozen=True, slots=True)
class Issuer:
    endpoint: Endpoint
    ca_file: Path | None
    host_certificate: Path
    tokens_per_minute: int


@dataclass(frozen=True, slots=True)
class Inbound:
    listen: tuple[str, int]
    certificate: Path
    callers_ca: Path


@dataclass(frozen=True, slots=True)
class Settings:
    state_path: Path
    debug: bool
    driver: str | None
    ovsdb: str
    ovs_rundir: Path
    southbound: Southbound
    nova: Nova
    timeouts: Timeouts
    limits: Limits
    metadata_dir: Path | None
    channels_file: Path | None
    secrets_dir: Path
    trunk_links: bool
    subports_inherit: bool
    proxy_threads: int
    manage_services: bool
    user: str | None
    metrics_listen: tuple[str, int] | None
    access_log: Path | None
    issuer: Issuer | None
    inbound: Inbound | None
    # These keys of [metadata_policy] differ from the defaults.
    policy: Overrides
    enforced: tuple[str, ...]
    aliases: tuple[str, ...]
    audit: bool
