"""Work out the values that `haproxy.cfg.j2` needs, and put the whole configuration together."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from msgspec.structs import replace

from doorstep.agent.plan.haproxy import channels, headers, tls
from doorstep.agent.plan.haproxy.syntax import Environment, Server, render
from doorstep.agent.snapshot import Servers, Services
from doorstep.common.contracts import issuance, paths, proxy
from doorstep.common.model.channels import METADATA_PORT, Endpoint

# These files are for listeners, health checks and the like.
_SPARE_DESCRIPTORS = 64
# HAProxy needs this much of a buffer for its own book-keeping, and again for the identity that it adds.
_SPARE_BYTES = 2048
_MOST_ADDED_BYTES = 16384
_PAUSE_MS = 250
# New channel connections are averaged over this, so that a burst passes.
_BURST_SECONDS = 10
# These files tell a new worker of the old ones, and are blank between reloads. The 1 is a format's version.
NO_HANDOVER = {paths.SERVER_STATES: b"1\n", paths.HELD_MAP: b""}
_FIXED_FILES = {
    paths.HAPROXY_SCRIPT: (resources.files(__package__) / paths.HAPROXY_SCRIPT).read_bytes(),
    paths.UNAVAILABLE_PAGE: (
        "HTTP/1.1 503 Service Unavailable\r\nContent-Type: text/plain\r\nRetry-After: 1\r\n"
        f"Content-Length: {len(proxy.UNAVAILABLE) + 1}\r\n\r\n{proxy.UNAVAILABLE}\n"
    ).encode(),
}


@dataclass(frozen=True, slots=True)
class ProxyConfig:
    text: str = field(repr=False)
    # These are the files that the text names, apart from the maps.
    files: Mapping[str, bytes] = field(repr=False)
    # HAProxy reports this, which tells what it has loaded from what is on disk.
    fingerprint: str
    # These are the addresses that are checked, by backend and by server.
    servers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # This has each channel's sections of the text, and `basis` has all else that the text was made from.
    channels: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    basis: object = field(default=None, repr=False, compare=False)

    def outdated(self, wanted: "ProxyConfig", channels: Set[str]) -> set[str]:
        """Return those of `channels` that this configuration lacks, or has in another form."""
        return {name for name in channels if self.channels.get(name) != wanted.channels.get(name)}

    def will_do_for(self, wanted: "ProxyConfig", used_channels: Set[str]) -> bool:
        """Every host has every channel, so an edit of one that no local guest may use is not worth a reload."""
        return self.basis == wanted.basis and not self.outdated(wanted, used_channels)


def proxy_config(services: Services, environment: Environment) -> ProxyConfig:
    settings = services.settings
    proxied = [listener for listener in services.listeners if listener.channel.tcp_ports]
    spare = _SPARE_DESCRIPTORS + 4 * settings.proxy_threads + len(services.nova_servers)
    spare += sum(len(each.servers) for each in proxied) + 2 * len(
        {port for each in proxied for port in each.channel.ports}
    )
    common: dict[str, Any] = {
        "settings": settings,
        "limits": settings.limits,
        "host": environment,
        "host_connections": max(64, min(settings.limits.host_connections, (environment.max_descriptors - spare) // 2)),
        "burst_seconds": _BURST_SECONDS,
    }
    servers = {each.name: channels.servers_of(each) for each in proxied}
    backends = {each.name: channels.backend(each, servers[each.name], common) for each in proxied}
    frontends, needs = [], {name: [text] for name, text in backends.items()}
    for users, text in channels.frontends(proxied, common):
        frontends.append(text)
        for each in users:
            needs[each.name].append(text)
    nova = servers[proxy.NOVA] = _nova_servers(services, environment)
    # HAProxy's table can count two rates.
    windows = [rate.seconds for rate in settings.limits.rates]
    main = render(
        "haproxy.cfg.j2",
        **common,
        timeouts=settings.timeouts,
        rate_tables={proxy.METADATA_TABLE: windows[:2]} | ({"rate1": windows[2:]} if windows[2:] else {}),
        nova=nova,
        has_names=any(each.channel.port == METADATA_PORT for each in proxied),
        # Of several addresses, only an idle one will do, so that one that has begun to hang gets no second request.
        short_way_places=1 if len(nova) > 1 else proxy.places_per_vm(settings.nova.concurrency),
        issuer=_named(
            "issuer", services.issuer_servers, lambda each: tls.for_name(services.issuer_credentials, each.host)
        ),
        issuer_seconds=issuance.LOOKUP_SECONDS + 2,
        pause_ms=_PAUSE_MS,
        spare_bytes=_SPARE_BYTES,
        rewrite_bytes=_SPARE_BYTES + min(max(map(headers.added_bytes, proxied), default=0), _MOST_ADDED_BYTES),
    )
    text = "\n".join([main, *frontends, *backends.values()])
    fingerprint = hashlib.sha256(b"".join([text.encode(), *_FIXED_FILES.values()])).hexdigest()[:16]
    return ProxyConfig(
        text=f"{text}\nglobal\n    description {fingerprint}\n",
        files={**_FIXED_FILES, **NO_HANDOVER, **tls.certificate_files(services)},
        fingerprint=fingerprint,
        servers={backend: {each.name: str(each.address) for each in named} for backend, named in servers.items()},
        channels={name: "".join(texts) for name, texts in needs.items()},
        basis=(replace(services, listeners=(), channels_digest=None), environment),
    )


def _nova_servers(services: Services, environment: Environment) -> list[Server]:
    """A host prefers its first address, so each host begins the list at another place."""
    servers, is_tls = services.nova_servers, services.settings.nova.tls
    start = zlib.crc32(environment.namespace.encode()) % max(1, len(servers))
    return _named(
        "nova", servers[start:] + servers[:start], lambda each: tls.for_nova(services, each) if is_tls else ""
    )


def _named(prefix: str, servers: Servers, tls_options: Callable[[Endpoint], str]) -> list[Server]:
    return [
        Server(f"{prefix}{n}", address, written, tls_options(written)) for n, (written, address) in enumerate(servers)
    ]
