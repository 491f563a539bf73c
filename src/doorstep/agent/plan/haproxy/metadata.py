"""Write the rules of port 80: limits, identity, and the choice between Nova and the responder."""

from doorstep.agent.plan.haproxy import guards, issuer, lease, limits, nova, syntax
from doorstep.agent.plan.haproxy.syntax import LOOK_UP_GUEST, PATIENT, TEXT, Environment, field, section
from doorstep.agent.snapshot import Services
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import Field, Route
from doorstep.common.contracts.proxy import AWAY, GUEST_HEADER, MAX_WAIT_SECONDS, SECOND_SIGNATURE_HEADER

# Line, headers and body together. Nova's only POST is a password of about 1 KiB.
MAX_REQUEST_BYTES = 16384
_ALLOWED_HEADERS = "accept|content-length|content-type|if-none-match|transfer-encoding|user-agent"
_UNAVAILABLE = f'{TEXT} string "Metadata is not available yet. Try again.\\n" hdr Retry-After 1'


def metadata_sections(services: Services, environment: Environment) -> list[str]:
    settings = services.settings
    to_responder = [
        *nova.persistent(),
        "http-request set-header Host doorstep",
        f"http-request set-header {GUEST_HEADER} %[{field(Field.KEY, 'txn')}]",
        f"server responder unix@/{paths.DOCUMENTS_SOCKET}",
        nova.PAUSE_SERVER,
    ]
    timeout = f"timeout server {settings.timeouts.server + 20}s"
    sections = [
        _frontend(settings, environment),
        section("backend responder", [timeout, PATIENT, *to_responder]),
        section("backend waiting", [f"timeout server {MAX_WAIT_SECONDS + 20}s", PATIENT, *to_responder]),
        guards.answers_section(),
        nova.pause_section(environment),
    ]
    if settings.issuer:
        sections.append(issuer.issuer_section(settings.issuer, services))
    if not settings.metadata_dir:
        sections.append(section("backend trunks", [timeout, *to_responder]))
        sections += nova.nova_sections(services, environment)
    return sections


def _frontend(settings: Settings, environment: Environment) -> str:
    route = field(Field.ROUTE, "txn")
    second_signature = f"http-request add-header {SECOND_SIGNATURE_HEADER} %[{field(Field.SECOND_SIGNATURE, 'txn')}]"
    # Closing on bytes that are still arriving would reset the connection, so the answer waits for them.
    too_large = f'tarpit status 413 {TEXT} string "The request is over {MAX_REQUEST_BYTES} bytes.\\n"'
    lines = [
        *syntax.binds(80, environment),
        *(syntax.access_log("metadata", True, guards.LOG_FIELDS) if settings.access_log else []),
        *limits.on_metadata_connection(settings.limits),
        *syntax.find_guest(),
        *limits.on_metadata_request(settings.limits),
        lease.WAIT,
        f"http-request return status 503 {_UNAVAILABLE} if {lease.HAS_GIVEN_UP}",
        "acl has_body req.hdr(content-length) -m found",
        "acl has_body req.hdr(transfer-encoding) -m found",
        "acl own_path path_beg /doorstep/",
        issuer.recognise(settings.issuer),
        f"http-request {too_large} if {{ req.hdr_val(content-length) gt {MAX_REQUEST_BYTES} }}",
        # A slow body must not hold one of the places at Nova.
        f"http-request wait-for-body time {settings.timeouts.http_request}s at-least {MAX_REQUEST_BYTES} if has_body",
        # It works for HTTP too, but in a condition HAProxy warns that it does not.
        "http-request set-var(req.size) req.len",
        f"http-request {too_large} if {{ var(req.size) -m int gt {MAX_REQUEST_BYTES} }}",
        # The guest is looked up for each request, since the signature and the route change.
        f"http-request set-var(txn.guest) {LOOK_UP_GUEST}",
        "timeout tarpit 1s",
        f"http-request tarpit status 503 {_UNAVAILABLE} unless {{ var(txn.guest) -m found }}",
        *guards.rules(has_log=bool(settings.access_log)),
        *([f"http-request allow if {issuer.ASKS}"] if settings.issuer else []),
        f'http-request return status 404 {TEXT} string "This port belongs to no instance.\\n"'
        f" if {{ {route} -m str {Route.NO_INSTANCE} }} !own_path",
        *limits.take_place(settings),
        # A script that pipes a request into nc half-closes, which looks like giving up. Libraries never do, and
        # they send one of these headers.
        "acl from_library req.hdr(user-agent) -m found",
        "acl from_library req.hdr(accept-encoding) -m found",
        "http-request set-var(txn.scripted) bool(true) if { http_first_req } !from_library",
        f"http-request del-header '^(?!(?:{_ALLOWED_HEADERS})$)' -m reg",
        f"http-request add-header X-Instance-ID %[{field(Field.INSTANCE_ID, 'txn')}]",
        f"http-request add-header X-Tenant-ID %[{field(Field.PROJECT_ID, 'txn')}]",
        f"http-request add-header X-Instance-ID-Signature %[{field(Field.SIGNATURE, 'txn')}]",
        *([second_signature] if settings.nova.second_secret else []),
        "http-request add-header X-Forwarded-For %[var(sess.address)]",
        f"http-response return status 503 {_UNAVAILABLE} if {{ status {' '.join(map(str, AWAY))} }}",
        *(f"http-error status {status} {_UNAVAILABLE}" for status in (502, 503, 504)),
        "http-after-response set-status 503 if { status 502 504 }",
        guards.TO_ANSWERS,
        *([f"use_backend {issuer.BACKEND} if {issuer.ASKS}"] if settings.issuer else []),
        "use_backend waiting if own_path { url_param(wait_for_change) -m found }",
        "use_backend responder if own_path",
    ]
    if settings.metadata_dir:
        lines.append("default_backend responder")
    else:
        lines += [
            "acl scripted var(txn.scripted) -m found",
            f"acl has_trunks {route} -m str {Route.WITH_TRUNKS}",
            # Nova ignores slashes, dots and escapes in a path, so the responder has the last word.
            "acl may_list_trunks path,url_dec -m sub _data.json",
            "use_backend responder if has_trunks may_list_trunks scripted",
            "use_backend trunks if has_trunks may_list_trunks",
            "use_backend relay if scripted",
            "default_backend nova",
        ]
    return section("frontend metadata", lines)
