"""Write the guards of port 80. A guest's entry in the map turns them on, so a new policy needs no reload.

Every request is examined whatever its policy, so that the counters and the log show what a guard would do.
"""

import re
from collections.abc import Iterable, Iterator

from doorstep.agent.plan.haproxy import issuer, tokens
from doorstep.agent.plan.haproxy.syntax import count, field, section
from doorstep.common.contracts import paths
from doorstep.common.contracts.guards import REHEARSED, Guard, Setting, alias_key
from doorstep.common.contracts.identity import Field
from doorstep.common.model.addresses import METADATA_V4
from doorstep.common.model.policy import USUAL_HOP_LIMIT

USER_DATA_NAMES = ("user_data", "user-data")
# Nova keeps injected files under `content`.
SECRET_NAMES = (*USER_DATA_NAMES, "password", "vendor_data", "content")
# This must be the first choice of a backend, since its requests have not been given an identity.
TO_ANSWERS = "use_backend guards if refused || asks_token"
LOG_FIELDS = "refused=%[var(txn.refused)] would_stop=%[var(txn.would),bytes(1)]"

_ADDRESSES = r"169\.254\.169\.254(?::\d*)?|\[?fe80:[0:]*:a9fe:a9fe(?:%[\w.%-]*)?(?:\](?::\d*)?)?"
# Each setting stops the requests that meet its condition.
_STOPS = {
    Setting.REFUSE_PROXIED: "proxied",
    Setting.TOKENS_REQUIRED: "!has_token !asks_token",
    Setting.TOKENS_AFTER_BOOT: "!has_token !asks_token booted",
    Setting.USER_DATA_BOOT: "secret booted user_data",
    Setting.HOP_LIMIT: "secret",
}
_REASONS = {
    Guard.ENABLED: "metadata is turned off for this port",
    Guard.REFUSE_PROXIED: "the request came through a proxy, or names another host",
    Guard.TOKENS: f"the request needs a valid {tokens.HEADER}, which PUT {tokens.PATH} returns",
    Guard.USER_DATA: "user data is served only while the instance boots",
}


def variables() -> list[str]:
    return [f"set-var proc.{each.counter} int(0)" for kind in (Guard, REHEARSED) for each in kind]


def rules(has_log: bool) -> Iterator[str]:
    """These need txn.guest and the ACL own_path, and must come before the guest's headers are dropped."""
    yield f"http-request set-var(req.on,ifnotempty) {field(Field.GUARDS, 'txn')}"
    yield f"http-request set-var(req.window_end) {field(Field.WINDOW_END, 'txn')}"
    yield "acl booted date,sub(req.window_end) ge 0"
    yield from _examine_sender()
    yield from tokens.check()
    yield f"acl user_data url -m reg -i '{naming(USER_DATA_NAMES)}'"
    names_secret = f"{{ url -m reg -i '{naming(SECRET_NAMES)}' }}"
    yield f"http-request set-var(req.secret) bool(1) if asks_token || {issuer.ASKS} || {names_secret}"
    yield "acl secret var(req.secret) -m found"
    yield from _judge()
    yield "acl refused var(txn.refused) -m found"
    yield "http-request allow if refused"
    for setting in REHEARSED:
        would = f"if {_STOPS[setting]} !{_is_on(setting)}"
        yield f"http-request {count(setting.counter)} {would}"
        if has_log:
            yield f"http-request set-var-fmt(txn.would) %[var(txn.would)],{setting} {would}"
    yield from _limit_hops()
    yield "http-request allow if asks_token"


def answers_section() -> str:
    """`allow` takes a request past the frontend's other rules to these, which so cost ordinary requests nothing."""
    lines = []
    for guard in Guard:
        is_it = f"if {{ var(txn.refused) -m str {guard} }}"
        status = 401 if guard == Guard.TOKENS else 403
        body = f"Refused by the metadata policy ({guard}): {_REASONS[guard]}.\\n"
        lines.append(f"http-request {count(guard.counter)} {is_it}")
        lines.append(f'http-request return status {status} content-type text/plain string "{body}" {is_it}')
    return section("backend guards", [*lines, *tokens.issue()])


def naming(names: Iterable[str]) -> str:
    """Return a pattern for every request target that has one of these names before its query.

    No slash or dot that Nova removes can make a name that is not there, so only escapes matter. A proxy in
    front of Nova may undo one layer of them, and Nova another. No group repeats without a bound, since a
    match that runs out of stack counts as none.
    """
    spelled = ("".join(f"(?:{re.escape(each)}|%(?:25){{0,2}}{ord(each):x})" for each in name) for name in names)
    return f"^(?:[^/]+//[^/]*)?[^?]*?(?:{'|'.join(spelled)})"


def _examine_sender() -> Iterator[str]:
    yield "http-request set-var(req.host) req.fhdr(host)"
    # A request that is meant for a proxy names its host in the target, and may have no Host header.
    yield "http-request set-var(req.host) url,field(3,/) unless { url_beg / } || { var(req.host) -m len gt 0 }"
    yield f"acl own_host var(req.host,{METADATA_V4}) -m str {METADATA_V4}"
    yield f"acl own_host var(req.host) -m reg -i '^(?:{_ADDRESSES})?$'"
    alias = rf"lower,regsub(:\d*$,),regsub(\.$,),regsub(^,{alias_key('')})"
    yield f"acl own_host 'var(req.host),{alias},map({paths.GRANTS_MAP})' -m found"
    yield "acl forwarded req.fhdr(x-forwarded-for) -m found"
    others = "{ req.fhdr(forwarded) -m found } || { req.fhdr(via) -m found }"
    yield f"http-request set-var(req.proxied) bool(1) if forwarded || {others} || !own_host"
    yield "acl proxied var(req.proxied) -m found"


def _is_on(setting: str) -> str:
    return f"{{ var(req.on) -m sub {setting} }}"


def _judge() -> Iterator[str]:
    stopped, off = {each: f"{_is_on(each)} {_STOPS[each]}" for each in _STOPS}, _is_on(Setting.DISABLED)
    conditions = {
        # Doorstep's own paths stay open, but for the identity, and so must the way to a token where they need one.
        Guard.ENABLED: [
            f"{off} !own_path !asks_token",
            f"{issuer.ASKS} {off}",
            f"asks_token {off} !{_is_on(Guard.TOKENS)}",
        ],
        # As on AWS, no token is sent through a proxy, and a wrong one is refused even where none is needed.
        Guard.REFUSE_PROXIED: [stopped[Setting.REFUSE_PROXIED], "asks_token forwarded", f"{issuer.ASKS} proxied"],
        Guard.TOKENS: [stopped[Setting.TOKENS_REQUIRED], stopped[Setting.TOKENS_AFTER_BOOT], tokens.IS_WRONG],
        Guard.USER_DATA: [stopped[Setting.USER_DATA_BOOT]],
    }
    for guard in reversed(Guard):
        yield f"http-request set-var(txn.refused) str({guard}) if {' || '.join(conditions[guard])}"


def _limit_hops() -> Iterator[str]:
    """Put the limit in the connection's DSCP, which the switch moves to each reply's hop limit.

    The mark is never taken off, or a secret that is sent again would leave with the usual limit.
    """
    yield f"http-request set-var(req.hops) {field(Field.HOP_LIMIT, 'txn')} if secret"
    # This action takes only a constant, so the rarer limits are left to Lua.
    yield f"http-request set-tos {1 << 2} if {{ var(req.hops) -m int eq 1 }}"
    yield f"http-request lua.limit_hops if {{ var(req.hops) -m int 2:{USUAL_HOP_LIMIT - 1} }}"
