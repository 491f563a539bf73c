"""Work out HAProxy's sections for the channels: a frontend for each run of ports, and a backend for each channel."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any

from doorstep.agent.plan.haproxy import headers, tls
from doorstep.agent.plan.haproxy.syntax import Server, render
from doorstep.agent.snapshot import Listener
from doorstep.common.contracts.proxy import frontend_of
from doorstep.common.model.addresses import METADATA_V4
from doorstep.common.model.channels import METADATA_PORT, Channel, Endpoint

# HAProxy multiplies a server's ID by 4,096 for its place on the ring, and that must fit 32 bits.
_IDS = 2**19
# A connection that was accepted waits about this many seconds for a backend, as long as TCP itself would try.
_HOLD_SECONDS = 900


def frontends(listeners: Sequence[Listener], common: Mapping[str, Any]) -> Iterator[tuple[list[Listener], str]]:
    """Yield each frontend's channels and its text. The text names no channel, so that most edits leave it alone."""
    by_port = defaultdict(list)
    for listener in listeners:
        for port in set(listener.channel.tcp_ports) - {METADATA_PORT}:
            by_port[port].append(listener)
    for _, run in groupby(sorted(by_port), lambda port: list(map(id, by_port[port]))):
        first, *rest = run
        channels = [each.channel for each in by_port[first]]
        text = render(
            "port.cfg.j2",
            **common,
            name=frontend_of(first),
            first=first,
            last=rest[-1] if rest else first,
            has_http=any(each.protocol == "http" for each in channels),
            has_tcp=any(each.protocol != "http" for each in channels),
            has_names=any(each.names for each in channels),
            idle_seconds=max(each.idle_timeout for each in channels),
        )
        yield by_port[first], text


def backend(listener: Listener, servers: Sequence[Server], common: Mapping[str, Any]) -> str:
    channel = listener.channel
    hosts = [_host_of(channel, each.host) for each in servers]
    return render(
        "channel.cfg.j2",
        **common,
        name=listener.name,
        channel=channel,
        dropped_headers=headers.dropped(channel),
        headers=headers.added(listener),
        allowed=headers.allowed(listener),
        host_header=hosts[0] if len(set(hosts)) == 1 else "",
        names_host=len(set(hosts)) > 1,
        check_headers=headers.for_check(listener, _checked_host(channel, hosts)),
        servers=list(zip(servers, _ids(channel, servers), strict=True)),
        # Bytes can be lost only where the guest sends them before any answer.
        retries=min(channel.idle_timeout, _HOLD_SECONDS) if channel.protocol == "tcp" and not channel.names else 0,
    )


def servers_of(listener: Listener) -> list[Server]:
    channel, servers = listener.channel, list[Server]()
    hosts = [_host_of(channel, written) for written, _ in listener.servers]
    for number, (written, address) in enumerate(listener.servers if channel.protocol != "dns" else ()):
        options = tls.for_name(listener.credentials, channel.tls_server_name or written.host) if channel.tls else ""
        if alpn := ",".join(channel.tls_alpn):
            options += f" alpn {alpn} check-alpn {alpn}"
        name = (
            _spelling(hosts[number], hosts[:number].count(hosts[number])) if len(set(hosts)) > 1 else f"backend{number}"
        )
        servers.append(Server(name, address, written, options))
    return servers


def _host_of(channel: Channel, written: Endpoint) -> str:
    """Return the Host that a request needs at this backend, or nothing to leave the one that it has."""
    if not (channel.tls and channel.protocol == "http") or any(name.lower() == "host" for name, _ in channel.headers):
        return ""
    name = (channel.tls_server_name or written.host).rstrip(".")
    return name if written.port == 443 else f"{name}:{written.port}"


def _checked_host(channel: Channel, hosts: Sequence[str]) -> str:
    if len(set(hosts)) > 1:
        return "%[srv_name]"
    name = next((each for each in channel.names if "*" not in each), METADATA_V4)
    return "".join(hosts[:1]) or (name if channel.port == METADATA_PORT else f"{name}:{channel.port}")


def _spelling(host: str, number: int) -> str:
    """HAProxy can send a server's name as Host, but names must differ. A host's several addresses differ in case."""
    letters = count()
    return "".join(each.upper() if each.isalpha() and number >> next(letters) & 1 else each for each in host)


def _ids(channel: Channel, servers: Sequence[Server]) -> list[int]:
    """A VM's backend follows from the IDs. They follow from the addresses, so that no edit or host differs on it."""
    if channel.balance != "instance":
        return list(range(1, len(servers) + 1))
    ids: list[int] = []
    for server in servers:
        wanted = zlib.crc32(str(server.address).encode())
        ids.append(next(each for step in count() if (each := (wanted + step) % _IDS + 1000) not in ids))
    return ids
