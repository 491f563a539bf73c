"""Write the way from a guest to the issuer of identity tokens. The host signs nothing, and only says who is asking."""

from collections.abc import Iterator

from doorstep.agent.plan.haproxy import limits, tls
from doorstep.agent.plan.haproxy.syntax import PATIENT, field, section
from doorstep.agent.snapshot import Services
from doorstep.common.config.settings import Issuer
from doorstep.common.contracts import issuance
from doorstep.common.contracts.identity import Field

BACKEND = "issuer"
# A request that meets this ACL, and passes the guards, skips the rest of the frontend.
ASKS = "asks_identity"

_HEADERS = {
    issuance.PORT_HEADER: Field.PORT_ID,
    issuance.INSTANCE_HEADER: Field.CONFIRMED_INSTANCE_ID,
    issuance.PROJECT_HEADER: Field.PROJECT_ID,
    issuance.NETWORK_HEADER: Field.NETWORK_ID,
}
# The host has this many requests in flight to each of the issuer's addresses.
_CONCURRENCY = 64


def recognise(issuer: Issuer | None) -> str:
    """With no issuer, the path is one more that the responder does not know."""
    return f"acl {ASKS} " + (f"path {issuance.GUEST_PATH} {issuance.GUEST_PATH}/" if issuer else "always_false")


def _refusals() -> Iterator[str]:
    yield f"acl too_long query -m len gt {issuance.MAX_QUERY_LENGTH}"
    yield "acl has_audience url_param(audience) -m len gt 0"
    for status, reason, condition in (
        ("405 hdr Allow GET", "Only GET is allowed here", "!{ method GET }"),
        (400, "Send the header Metadata: true", "!{ req.fhdr(metadata) -m str -i true }"),
        (400, f"Give an audience of 1 to {issuance.MAX_AUDIENCE_LENGTH} characters", "too_long || !has_audience"),
        (400, "Send no body", "{ req.body_size gt 0 }"),
        (403, "Only a VM's own NIC gets an identity token", f"!{{ {field(Field.OWN_NIC, 'txn')} -m str 1 }}"),
    ):
        yield f'http-request return status {status} content-type text/plain string "{reason}.\\n" if {condition}'


def issuer_section(issuer: Issuer, services: Services) -> str:
    """The servers have no checks, so an idle host costs the issuer nothing. A retry takes the next address."""
    lines = [
        PATIENT,
        *_refusals(),
        *limits.on_identity_request(issuer.tokens_per_minute),
        "http-request del-header . -m reg",
        f"http-request set-uri {issuance.ISSUER_PATH}?%[query]",
        f"http-request set-header Host {issuer.endpoint}",
        *(f"http-request set-header {name} %[{field(which, 'txn')}]" for name, which in _HEADERS.items()),
        "balance roundrobin",
        "http-reuse always",
        "option redispatch 1",
        "retries 3",
        "retry-on conn-failure empty-response",
        "timeout connect 2s",
        "timeout queue 2s",
        f"timeout server {issuance.LOOKUP_SECONDS + 2}s",
    ]
    for number, (written, address) in enumerate(services.issuer_servers):
        verified = tls.for_name(services.issuer_credentials, written.host)
        lines.append(f"server issuer{number} {address} maxconn {_CONCURRENCY} {verified}")
    return section(f"backend {BACKEND}", lines)
