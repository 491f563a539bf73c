"""Write one `listen` section for each HTTP or TCP channel."""

import base64
from collections.abc import Iterator

from doorstep.agent.plan.haproxy import lease, limits, syntax, tls
from doorstep.agent.plan.haproxy.syntax import Environment, field, section
from doorstep.agent.snapshot import Listener
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.grants import grant_to_all
from doorstep.common.contracts.identity import Field
from doorstep.common.contracts.lease import exemption
from doorstep.common.model.channels import Part

_PLACEHOLDERS = {
    "instance_id": field(Field.CONFIRMED_INSTANCE_ID, "sess"),
    "project_id": field(Field.PROJECT_ID, "sess"),
    "network_id": field(Field.NETWORK_ID, "sess"),
    "port_id": field(Field.PORT_ID, "sess"),
    "guest_address": "var(sess.address)",
}
# A backend might believe these, whoever sent them.
_NEVER_FROM_GUESTS = (
    *("x-instance-id.*", "x-tenant-id", "x-metadata-provider.*", "x-doorstep-.*"),
    *("x-forwarded-.*", "forwarded", "x-real-ip", "connection"),
)


def added_header_bytes(listener: Listener) -> int:
    """Return the most that the headers can add. No placeholder's value is over 128 bytes."""

    def size(part: Part) -> int:
        if part.kind == "placeholder":
            return 128
        return len(listener.credentials.secrets[part.value] if part.kind == "secret" else part.value)

    return sum(len(name) + 8 + sum(map(size, parts)) for name, parts in listener.channel.headers)


def channel_section(listener: Listener, settings: Settings, environment: Environment, host_limit: int) -> str:
    channel = listener.channel
    http = channel.protocol == "http"
    lines = [
        f"mode {'http' if http else 'tcp'}",
        # HAProxy would warn of these two defaults at every start.
        *([] if http else ["no option disable-h2-upgrade", "no option idle-close-on-response"]),
        syntax.PATIENT,
        *syntax.binds(channel.port, environment),
        *(syntax.access_log(channel.name, http) if settings.access_log else []),
        *_admission(listener, settings, host_limit),
        *(_http_rules(listener) if http else []),
        *(f"timeout {side} {channel.idle_timeout}s" for side in ("client", "server", "tunnel")),
        # TCP keep-alives find the guests and backends that went away without a word.
        *(line for side in ("cli", "srv") for line in (f"option {side}tcpka", f"{side}tcpka-idle 300s")),
        "balance roundrobin",
        "option redispatch 1",
        "retries 3",
        *_servers(listener),
    ]
    return section(f"listen {listener.name}", lines)


def _admission(listener: Listener, settings: Settings, host_limit: int) -> Iterator[str]:
    yield from syntax.find_guest()
    yield f"tcp-request session set-var(sess.network) {_PLACEHOLDERS['network_id']}"
    yield f"tcp-request session set-var(sess.project) {_PLACEHOLDERS['project_id']}"
    granted = f"map({paths.GRANTS_MAP}) -m found"
    yield f"acl open str({grant_to_all(listener.name)}),{granted}"
    yield f"acl open str({listener.name}),concat(/,sess.network),concat(/,sess.project),{granted}"
    yield "tcp-request session reject unless { var(sess.guest) -m found } open"
    yield from limits.on_channel_connection(settings.limits, host_limit)
    yield f"tcp-request session set-var(sess.unleased) str({exemption(listener.name)}),map({paths.GRANTS_MAP})"
    yield lease.WAIT
    # The guest may have gone while it waited, and then its bytes may be a successor's.
    yield f"tcp-request content reject unless {{ {syntax.LOOK_UP_GUEST} -m found }} open"
    if listener.channel.proxy_protocol:
        yield "tcp-request content set-src var(sess.address)"
        yield f"unique-id-format %[{field(Field.PROXY_IDENTITY, 'sess')}]"


def _http_rules(listener: Listener) -> Iterator[str]:
    channel, secrets = listener.channel, listener.credentials.secrets
    yield f"http-request return status 503 hdr Retry-After 1 if {lease.HAS_GIVEN_UP}"
    yield "http-request deny unless open"
    # Any other upgrade would open a tunnel for requests whose headers we do not set.
    yield "http-request del-header upgrade unless { req.fhdr(upgrade) -m str -i websocket }"
    yield "http-request set-header upgrade websocket if { req.fhdr(upgrade) -m found }"
    # Some servers read "_" as "-".
    names = [*_NEVER_FROM_GUESTS, *(name.lower() for name, _ in channel.headers)]
    pattern = "|".join(name.replace("_", "-").replace("-", "[-_]") for name in names)
    yield f"http-request del-header '^(?:{pattern})$' -m reg"
    yield "http-request set-header connection upgrade if { req.fhdr(upgrade) -m found }"
    yield "http-request set-header X-Forwarded-For %[var(sess.address)]"
    for name, parts in channel.headers:
        yield f"http-request set-header {name} {''.join(_rendered(part, listener) for part in parts)}"
    if channel.signing_key:
        claims = ";".join(f"{name}=%[{sample}]" for name, sample in _PLACEHOLDERS.items())
        key = base64.b64encode(secrets[channel.signing_key]).decode()
        yield f"http-request set-header X-Doorstep-Identity v=1;channel={channel.name};{claims};time=%[date]"
        signed = f"req.fhdr(x-doorstep-identity),hmac(sha256,{key}),hex,lower"
        yield f"http-request set-header X-Doorstep-Signature %[{signed}]"


def _rendered(part: Part, listener: Listener) -> str:
    if part.kind == "placeholder":
        return f"%[{_PLACEHOLDERS[part.value]}]"
    return syntax.literal(listener.credentials.secrets[part.value] if part.kind == "secret" else part.value.encode())


def channel_servers(listener: Listener) -> dict[str, str]:
    """Return each server's address, by its name."""
    return {f"backend{number}": str(address) for number, (_, address) in enumerate(listener.servers)}


def _servers(listener: Listener) -> Iterator[str]:
    channel = listener.channel
    if channel.health_check_path:
        host = channel.tls_server_name or channel.backends[0]
        yield "option httpchk"
        yield f"http-check send meth GET uri {channel.health_check_path} ver HTTP/1.1 hdr Host {host}"
    servers = channel_servers(listener)
    # When all look down, one is tried all the same, and each is as likely.
    yield "option persist"
    for number, name in enumerate(servers):
        yield f"use-server {name} if {{ nbsrv eq 0 }} {{ rand({len(servers) - number}) eq 0 }}"
    for (name, address), (written, _) in zip(servers.items(), listener.servers, strict=True):
        words = ["check inter 5s fastinter 500ms downinter 1s fall 2 rise 1"]
        words.append("observe layer4 error-limit 1 on-error fail-check")
        if channel.health_check_port:
            words.append(f"port {channel.health_check_port}")
        if channel.tls:
            words.append(tls.for_name(listener.credentials, channel.tls_server_name or written.host))
        if channel.proxy_protocol:
            words.append("send-proxy-v2 proxy-v2-options unique-id")
        yield f"server {name} {address} {' '.join(words)}"
