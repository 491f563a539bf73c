"""Issue and check session tokens, as AWS's IMDSv2 does.

A token is its expiry in milliseconds, a dot, and a MAC of that expiry under the instance's own key. So nothing is
stored, and any host that can derive the key accepts it.
"""

from collections.abc import Iterator

from doorstep.agent.plan.haproxy.syntax import TEXT, field
from doorstep.common.contracts.identity import Field

PATH = "/latest/api/token"
HEADER = "X-aws-ec2-metadata-token"
# Some clients send back whatever their PUT got, an error page too. That is no token, rather than a wrong one.
IS_WRONG = "!has_token !asks_token { var(req.token) -m reg '^[\\w.+/=-]+$' }"

_TTL_HEADER = f"{HEADER}-ttl-seconds"
_MAX_SECONDS = 21600
_MAC = "hmac(sha256,req.key),hex"


def check() -> Iterator[str]:
    """Define the ACLs asks_token and has_token."""
    yield "acl token_path path -m reg '^/+latest/+api/+token/*$'"
    yield "http-request set-var(req.asks) bool(1) if { path_sub token } token_path"
    yield "acl asks_token var(req.asks) -m found"
    yield "acl has_token var(txn.ttl) -m found"
    yield f"http-request set-var(req.token) req.fhdr({HEADER})"
    # A MAC is dear, so a connection remembers the last token that it has proved.
    yield "acl proved var(req.token),secure_memcmp(sess.proved) -m bool"
    yield "http-request set-var(req.expiry) var(req.token),field(1,.) unless proved"
    yield "acl to_prove var(req.expiry) -m found"
    yield "http-request set-var(req.mac) var(req.token),field(2,.,0) if to_prove"
    yield f"acl genuine var(req.expiry),{_MAC},secure_memcmp(req.mac) -m bool"
    for key in (Field.TOKEN_KEY, Field.SECOND_TOKEN_KEY):
        yield f"http-request set-var(req.key) {field(key, 'txn')} if to_prove !proved"
        # An empty key is none, and anyone could sign with it.
        is_genuine = "to_prove !proved { var(req.key) -m len gt 0 } genuine"
        yield f"http-request set-var(sess.proved) var(req.token) if {is_genuine}"
    yield "http-request set-var(sess.expiry) var(req.expiry),add(0) if to_prove proved"
    is_valid = "proved { date(0,ms),sub(sess.expiry) lt 0 }"
    yield f"http-request set-var(txn.ttl) date(0,ms),neg,add(sess.expiry),div(1000) if {is_valid}"
    yield f"http-after-response set-header {_TTL_HEADER} %[var(txn.ttl)] if has_token"


def issue() -> Iterator[str]:
    """These answer every request that reaches them."""
    wrong_method = f'{TEXT} string "A token is asked for with PUT.\\n" hdr Allow PUT'
    yield f"http-request return status 405 {wrong_method} unless {{ method PUT }}"
    yield "http-request unset-var(txn.ttl)"
    is_number = f"{{ req.fhdr({_TTL_HEADER}) -m reg '^[0-9]{{1,5}}$' }}"
    yield f"http-request set-var(req.ttl) req.fhdr({_TTL_HEADER}),add(0) if {is_number}"
    wrong_ttl = f'{TEXT} string "{_TTL_HEADER} must be a number from 1 to {_MAX_SECONDS}.\\n"'
    yield f"http-request return status 400 {wrong_ttl} unless {{ var(req.ttl) -m int 1:{_MAX_SECONDS} }}"
    yield "http-request set-var(req.expiry) var(req.ttl),mul(1000)"
    yield "http-request set-var(req.expiry) date(0,ms),add(req.expiry)"
    yield f"http-request set-var(req.key) {field(Field.TOKEN_KEY, 'txn')}"
    token = f"%[var(req.expiry)].%[var(req.expiry),concat(),{_MAC}]"
    yield f"http-request return status 200 {TEXT} lf-string {token} hdr {_TTL_HEADER} %[var(req.ttl)]"
