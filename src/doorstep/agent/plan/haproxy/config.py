"""Put the whole configuration together. Paths in it are relative to the state folder."""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from msgspec.structs import replace

from doorstep.agent.plan.haproxy import checks, guards, lease, limits, script
from doorstep.agent.plan.haproxy.channel_sections import (
    added_header_bytes,
    channel_section,
    channel_servers,
)
from doorstep.agent.plan.haproxy.metadata import MAX_REQUEST_BYTES, metadata_sections
from doorstep.agent.plan.haproxy.nova import nova_servers
from doorstep.agent.plan.haproxy.syntax import Environment, section
from doorstep.agent.plan.haproxy.tls import certificate_files
from doorstep.agent.snapshot import Services
from doorstep.common.contracts import paths

# These files are for listeners, health checks and the like.
_SPARE_DESCRIPTORS = 64
# HAProxy needs this much of a buffer for its own book-keeping, and again for the identity that it adds.
_SPARE_BYTES = 2048
_MOST_ADDED_BYTES = 16384
# These files tell a new worker of the old ones, and are blank between reloads. The 1 is a format's version.
NO_HANDOVER = {paths.SERVER_STATES: b"1\n", paths.HELD_MAP: b""}
_SCRIPT = script.SCRIPT + checks.SCRIPT + lease.SCRIPT


@dataclass(frozen=True, slots=True)
class ProxyConfig:
    text: str = field(repr=False)
    # These are the files that the text names, apart from the maps.
    files: Mapping[str, bytes] = field(repr=False)
    # HAProxy reports this, which tells what it has loaded from what is on disk.
    fingerprint: str
    # These are the addresses that are checked, by backend and by server.
    servers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # This has each channel's section of the text, and `basis` has all else that the text was made from.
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
    proxied = [listener for listener in services.listeners if listener.channel.transport == "tcp"]
    spare = _SPARE_DESCRIPTORS + 4 * settings.proxy_threads + len(services.nova_servers)
    spare += sum(2 + len(listener.servers) for listener in proxied)
    host_limit = max(64, min(settings.limits.host_connections, (environment.max_descriptors - spare) // 2))
    rewrite = _SPARE_BYTES + min(max(map(added_header_bytes, proxied), default=0), _MOST_ADDED_BYTES)
    timeouts = settings.timeouts
    channels = {each.name: channel_section(each, settings, environment, host_limit) for each in proxied}
    sections = [
        "# Written by doorstep agent, which overwrites any change.\n",
        section(
            "global",
            [
                f"chroot {paths.JAIL}",
                f"uid {environment.uid}",
                f"gid {environment.gid}",
                f"nbthread {settings.proxy_threads}",
                f"maxconn {host_limit}",
                "no strict-limits",
                # A stray second copy must fail to bind, rather than share the guests.
                "noreuseport",
                # No larger than it must be: each request's whole buffer is copied, in case of a retry.
                f"tune.bufsize {MAX_REQUEST_BYTES + _SPARE_BYTES + rewrite}",
                f"tune.maxrewrite {rewrite}",
                "tune.ssl.cachesize 0",
                # Else HAProxy loads every CA of the system, for a client that is never used.
                "httpclient.ssl.verify none",
                # Newer versions warn unless they are told, though the script reads no sample.
                *(".if version_atleast(3.1.1)", "tune.lua.bool-sample-conversion normal", ".endif"),
                f"lua-load {paths.HAPROXY_SCRIPT}",
                "spread-checks 20",
                f"server-state-file {paths.SERVER_STATES}",
                *limits.variables(),
                *guards.variables(),
            ],
        ),
        section(
            "defaults",
            [
                "mode http",
                "backlog 4096",
                # One HTTP/2 connection could carry a hundred requests past the connection limit.
                "option disable-h2-upgrade",
                # At a reload, closing an idle connection could cross the guest's next request.
                "option idle-close-on-response",
                # A guest that gives up frees its place. HAProxy 2.6.12 needs this in the frontend too, which
                # can only inherit it.
                "option abortonclose",
                "load-server-state-from-file global",
                "timeout connect 3s",
                f"timeout client {timeouts.client}s",
                f"timeout server {timeouts.server}s",
                f"timeout http-request {timeouts.http_request}s",
                f"timeout http-keep-alive {timeouts.http_keep_alive}s",
            ],
        ),
        *metadata_sections(services, environment),
        *limits.tables(settings.limits),
        lease.SECTION,
        # This loads the maps even with no channel, so that every worker takes the same edits.
        section(
            "backend grants", [f"acl unused str(-),map({name}) -m found" for name in (paths.GRANTS_MAP, paths.HELD_MAP)]
        ),
        *channels.values(),
    ]
    fingerprint = hashlib.sha256("".join(sections).encode() + _SCRIPT).hexdigest()[:16]
    sections.append(section("global", [f"description {fingerprint}"]))
    files = {paths.HAPROXY_SCRIPT: _SCRIPT, **NO_HANDOVER, **certificate_files(services)}
    servers = {"nova": nova_servers(services), **{each.name: channel_servers(each) for each in proxied}}
    basis = replace(services, listeners=(), channels_digest=None), environment
    return ProxyConfig("\n".join(sections), files, fingerprint, servers, channels, basis)
