"""Port 80: limits, identity, and the ways to Nova and the responder.

HAProxy cannot pause between retries, so that waiting is built from servers. A request that Nova
fails goes to the responder's `hold` socket, which repeats it until Nova is back. One that the
responder fails alternates between it and `pause`, which answers 503 after a quarter of a second.
"""

from doorstep.agent.plan.haproxy import syntax, tls
from doorstep.agent.plan.haproxy.syntax import LOOK_UP_GUEST, Environment, field, section
from doorstep.agent.snapshot import Servers, Services
from doorstep.common.config.settings import Limits, Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import Field, Route
from doorstep.common.contracts.proxy import AWAY, GUEST_HEADER, HOLD_SECONDS, MAX_WAIT_SECONDS, RETRY_HEADER

# Line, headers and body together. Nova's only POST is a password of about 1 KiB.
MAX_REQUEST_BYTES = 16384
_ALLOWED_HEADERS = "accept|content-length|content-type|if-none-match|transfer-encoding|user-agent"
_PAUSE_MS = 250
_RETRIES = 2 * int(HOLD_SECONDS * 1000 + 1000) // _PAUSE_MS + 1
_CONNECT_SECONDS = 2

# `tcp-request inspect-delay` would need no Lua, but HAProxy 2.6.12 ends it once a request is whole.
# It is over a second because a rate is an estimate, in which the last second's requests linger.
SCRIPT = b'core.register_action("delay", {"http-req"}, function() core.msleep(1200) end)\n'

_TEXT = "content-type text/plain"
_UNAVAILABLE = f'{_TEXT} string "Metadata is not available yet. Try again.\\n" hdr Retry-After 1'
_PAUSE = f"server pause unix@/{paths.PAUSE_SOCKET}"


def metadata_sections(services: Services, environment: Environment) -> list[str]:
    settings = services.settings
    to_responder = [
        *_persistent(),
        "http-request set-header Host doorstep",
        f"http-request set-header {GUEST_HEADER} %[{field(Field.KEY, 'txn')}]",
        f"server responder unix@/{paths.DOCUMENTS_SOCKET}",
        _PAUSE,
    ]
    owner = f"mode 600 uid {environment.uid}"
    sections = [
        *_rate_tables(settings.limits),
        _frontend(settings, environment),
        section("backend responder", [f"timeout server {settings.timeouts.server + 20}s", *to_responder]),
        section(
            "backend waiting",
            [f"timeout server {MAX_WAIT_SECONDS + 20}s", *to_responder],
        ),
        section(
            "listen pause",
            [
                f"bind unix@{paths.JAIL}/{paths.PAUSE_SOCKET} {owner}",
                # After a failure on a reused connection, HAProxy would close on the guest with no answer.
                "option httpclose",
                f"timeout tarpit {_PAUSE_MS}ms",
                "http-request tarpit deny_status 503",
            ],
        ),
    ]
    if not settings.metadata_dir:
        again = [
            f"bind unix@{paths.JAIL}/{paths.NOVA_SOCKET} {owner}",
            f"http-request set-header {RETRY_HEADER} 1",
            "default_backend nova",
        ]
        sections += [section("frontend nova_again", again), _nova(services)]
    return sections


def _persistent() -> list[str]:
    return [
        "balance first",
        "http-reuse always",
        "option redispatch 1",
        f"retries {_RETRIES}",
        "retry-on conn-failure empty-response junk-response 502 503 504",
        "http-request disable-l7-retry unless METH_GET",
    ]


def _rate_tables(limits: Limits) -> list[str]:
    windows = [rate.seconds for rate in limits.rates] or [1]
    return [
        section(
            f"backend rate{counter}",
            [f"stick-table type string len 12 size 128k expire {2 * seconds}s store conn_cur,gpc0_rate({seconds}s)"],
        )
        for counter, seconds in enumerate(windows)
    ]


def _limit_rules(limits: Limits) -> tuple[list[str], list[str]]:
    """A request over a limit waits, and is refused only if it is still over.

    The rates count admitted requests, so a client that sends one at a time is only slowed.
    """
    over = [f"sc{counter}_gpc0_rate ge {rate.requests}" for counter, rate in enumerate(limits.rates)]
    if limits.connections:
        over.append(f"sc0_conn_cur gt {limits.connections}")
    port = f"{LOOK_UP_GUEST},field({Field.KEY.value},|)"
    counters = range(len(limits.rates) or 1)
    early = [f"tcp-request connection track-sc{counter} {port} table rate{counter}" for counter in counters]
    if limits.connections:
        early.append(f"tcp-request connection reject if {{ sc0_conn_cur gt {2 * limits.connections} }}")
    if not over:
        return early, []
    late = [
        *(f"acl over_limit {test}" for test in over),
        "http-request set-var(proc.delayed) var(proc.delayed),add(1) if over_limit",
        "http-request lua.delay if over_limit",
        "http-request set-var(proc.refused) var(proc.refused),add(1) if over_limit",
        f'http-request deny status 429 {_TEXT} string "Too many requests.\\n" hdr Retry-After 1 if over_limit',
        *(f"http-request sc-inc-gpc0({counter})" for counter in range(len(limits.rates))),
    ]
    return early, late


def _frontend(settings: Settings, environment: Environment) -> str:
    early, late = _limit_rules(settings.limits)
    route = field(Field.ROUTE, "txn")
    too_large = f'deny status 413 {_TEXT} string "The request is over {MAX_REQUEST_BYTES} bytes.\\n"'
    lines = [
        *syntax.binds(80, environment),
        *(syntax.access_log("metadata", http=True) if settings.access_log else []),
        *early,
        *syntax.find_guest(),
        *late,
        "acl has_body req.hdr(content-length) -m found",
        "acl has_body req.hdr(transfer-encoding) -m found",
        "acl own_path path_beg /doorstep/",
        f"http-request {too_large} if {{ req.hdr_val(content-length) gt {MAX_REQUEST_BYTES} }}",
        # A slow body must not hold one of the places at Nova.
        f"http-request wait-for-body time {settings.timeouts.http_request}s at-least {MAX_REQUEST_BYTES} if has_body",
        # It works for HTTP too, but in a condition HAProxy warns that it does not.
        "http-request set-var(req.size) req.len",
        f"http-request {too_large} if {{ var(req.size) -m int gt {MAX_REQUEST_BYTES} }}",
        # Looked up for each request, since the signature and the route change.
        f"http-request set-var(txn.guest) {LOOK_UP_GUEST}",
        "timeout tarpit 1s",
        f"http-request tarpit status 503 {_UNAVAILABLE} unless {{ var(txn.guest) -m found }}",
        f'http-request return status 404 {_TEXT} string "This port belongs to no instance.\\n"'
        f" if {{ {route} -m str {Route.NO_INSTANCE} }} !own_path",
        f"http-request del-header '^(?!(?:{_ALLOWED_HEADERS})$)' -m reg",
        f"http-request add-header X-Instance-ID %[{field(Field.INSTANCE_ID, 'txn')}]",
        f"http-request add-header X-Tenant-ID %[{field(Field.PROJECT_ID, 'txn')}]",
        f"http-request add-header X-Instance-ID-Signature %[{field(Field.SIGNATURE, 'txn')}]",
        "http-request add-header X-Forwarded-For %[var(sess.address)]",
        f"http-response return status 503 {_UNAVAILABLE} if {{ status {' '.join(map(str, AWAY))} }}",
        *(f"http-error status {status} {_UNAVAILABLE}" for status in (502, 503, 504)),
        "http-after-response set-status 503 if { status 502 504 }",
        "use_backend waiting if own_path { url_param(wait_for_change) -m found }",
        "use_backend responder if own_path",
    ]
    if settings.metadata_dir:
        lines.append("default_backend responder")
    else:
        lines += [
            # Nova ignores slashes, dots and escapes in a path, so the responder has the last word.
            f"use_backend responder if {{ {route} -m str {Route.WITH_TRUNKS} }} {{ path,url_dec -m sub _data.json }}",
            "default_backend nova",
        ]
    return section("frontend metadata", lines)


def _nova(services: Services) -> str:
    nova, timeouts = services.settings.nova, services.settings.timeouts
    servers = services.nova_servers
    lines = [
        *_persistent(),
        f"timeout connect {min(timeouts.connect, _CONNECT_SECONDS)}s",
        # A guest that times out in the queue tries again, where a 503 would cost it a file.
        f"timeout queue {timeouts.server}s",
        "timeout check 5s",
        "option httpchk",
        # Without this rule, HAProxy 3.3 would make up an SNI for the check from its Host header.
        "http-check connect default",
        f"http-check send meth GET uri / ver HTTP/1.1 hdr Host {nova.endpoints[0]} hdr Connection close",
        "http-check expect ! status 502-504",
        # A port with few connections goes ahead of a greedy one in the queue.
        "http-request set-priority-class sc0_conn_cur,div(4)",
        *_choose_server(servers),
        f"server hold unix@/{paths.RETRY_SOCKET}",
        _PAUSE,
    ]
    for number, (written, address) in enumerate(servers):
        # With no weight, a server is reached only by name, and every retry goes to `hold`.
        options = (
            f"weight 0 maxconn {nova.concurrency} check inter {nova.check_interval}s fastinter 500ms"
            " downinter 500ms fall 2 rise 1 observe layer4 error-limit 1 on-error fail-check"
        )
        if nova.tls:
            options += " " + tls.for_nova(services, written)
        lines.append(f"server nova{number} {address} {options}")
    return section("backend nova", lines)


def _choose_server(servers: Servers) -> list[str]:
    """A random server that is up, and the Host header that goes with it."""
    if len(servers) == 1:
        return [f"http-request set-header Host {servers[0][0]}", "use-server nova0 if TRUE"]
    lines = [f"http-request set-var(txn.pick) rand({len(servers) or 1})", "http-request set-header Host nova"]
    for number in range(len(servers)):
        up = f"{{ srv_is_up(nova{number}) }}"
        first_or_due = f"{up} !{{ var(txn.nova) -m found }} || {up} {{ var(txn.pick) -m int ge {number} }}"
        lines.append(f"http-request set-var(txn.nova) int({number}) if {first_or_due}")
    for number, (written, _) in enumerate(servers):
        chosen = f"if {{ var(txn.nova) -m int eq {number} }}"
        lines += [f"http-request set-header Host {written} {chosen}", f"use-server nova{number} {chosen}"]
    return lines
