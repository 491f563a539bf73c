"""A VM's share of HAProxy's connections, of Nova, and of the host's ports towards backends.

HAProxy can track three tables for a request. The first has the connections and two rates, the
second a third rate, and the last the places at Nova.
"""

from collections.abc import Iterator

from doorstep.agent.plan.haproxy.syntax import LOOK_UP_GUEST, count, field, section
from doorstep.common.config.settings import Limits, Rate, Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.identity import Field
from doorstep.common.contracts.proxy import Resource

METADATA_TABLE, CHANNELS_TABLE = "rate0", "channel_connections"
# In the map of what old workers hold, this key has the time after which the counts are ignored.
HELD_UNTIL = "until"
# HAProxy counts how often a VM reached each of these, in a variable of that name.
COUNTED = Resource.NOVA_PLACES, Resource.CHANNEL_CONNECTIONS, Resource.BACKEND_PORTS, Resource.IDENTITY_TOKENS

# It is over a second because a rate is an estimate, in which the last second's requests linger.
_DELAY_MS = 1200
# New channel connections are averaged over this, so that a burst passes.
_PORTS_SECONDS = 10
_TABLE = "stick-table type string len 16 size 128k"
_SHARE = field(Field.SHARE, "sess")
_TOO_MANY = 'deny status 429 content-type text/plain string "Too many requests.\\n" hdr Retry-After 1'


def variables() -> list[str]:
    return [f"set-var proc.{name} int(0)" for name in ("delayed", "refused", *COUNTED)]


def tables(limits: Limits) -> list[str]:
    sections = []
    for number in _tracked(limits):
        rates = [(counter, rate.seconds) for table, counter, rate in _rates(limits) if table == number]
        stored = "".join(f",gpc{counter}_rate({seconds}s)" for counter, seconds in rates)
        expiry = 2 * max((seconds for _, seconds in rates), default=1)
        sections.append(section(f"backend rate{number}", [f"{_TABLE} expire {expiry}s store conn_cur{stored}"]))
    channels = f"{_TABLE} expire {2 * _PORTS_SECONDS}s store conn_cur,gpc0_rate({_PORTS_SECONDS}s)"
    return [
        *sections,
        section("backend places", [f"{_TABLE} expire 1s store conn_cur"]),
        section(f"backend {CHANNELS_TABLE}", [channels]),
    ]


def on_metadata_connection(limits: Limits) -> Iterator[str]:
    share = f"{LOOK_UP_GUEST},field({Field.SHARE.value},|)"
    for number in _tracked(limits):
        yield f"tcp-request connection track-sc{number} {share} table rate{number}"
    if limits.connections:
        yield f"tcp-request connection reject if {{ sc0_conn_cur gt {2 * limits.connections} }}"


def on_metadata_request(limits: Limits) -> Iterator[str]:
    """A request over a limit waits, and is refused only if it is still over.

    The rates count admitted requests, so a client that sends one at a time is only slowed.
    """
    over = [f"sc{table}_gpc{counter}_rate ge {rate.requests}" for table, counter, rate in _rates(limits)]
    if limits.connections:
        yield from _look_up_held(METADATA_TABLE)
        yield f"tcp-request session reject if {{ sc0_conn_cur,add(sess.held) gt {2 * limits.connections} }}"
        over += [f"sc0_conn_cur{held} gt {limits.connections}" for held in ("", ",add(sess.held)")]
    if over:
        yield from (f"acl over_limit {test}" for test in over)
        yield f"http-request {count('delayed')} if over_limit"
        yield f"http-request lua.delay {_DELAY_MS} if over_limit"
        yield f"http-request {count('refused')} if over_limit"
        yield f"http-request {_TOO_MANY} if over_limit"
        yield from (f"http-request sc-inc-gpc{counter}({table})" for table, counter, _ in _rates(limits))


def take_place(settings: Settings) -> Iterator[str]:
    """A request holds one of its VM's places until its answer has been sent, however slowly the guest reads."""
    places = max(1, settings.nova.concurrency // 4)
    yield f"http-request set-var(txn.share) {_SHARE} unless own_path"
    yield f"acl no_place var(txn.share),table_conn_cur(places) ge {places}"
    yield f"http-request {count(Resource.NOVA_PLACES)} if no_place"
    yield f"http-request lua.await_place {places} {1000 * settings.timeouts.server} if no_place"
    yield f"http-request {_TOO_MANY} if no_place"
    yield "http-request track-sc2 var(txn.share) table places"


def on_identity_request(per_minute: int) -> Iterator[str]:
    """These lines are for the issuer's backend. Such a request takes no place at Nova, so the last table is free."""
    if per_minute:
        yield f"{_TABLE} expire 120s store gpc0_rate(60s)"
        yield f"http-request track-sc2 {_SHARE}"
        yield f"acl too_often sc2_gpc0_rate ge {per_minute}"
        yield f"http-request {count(Resource.IDENTITY_TOKENS)} if too_often"
        yield f"http-request {_TOO_MANY} if too_often"
        yield "http-request sc-inc-gpc0(2)"


def on_channel_connection(limits: Limits, host_limit: int) -> Iterator[str]:
    # All channels together may use half of the host's connections, and one channel a quarter.
    yield f"maxconn {host_limit // 4}"
    yield f"tcp-request session track-sc0 str(all) table {CHANNELS_TABLE}"
    yield f"tcp-request session reject if {{ sc0_conn_cur gt {host_limit // 2} }}"
    yield f"tcp-request session track-sc1 {_SHARE} table {CHANNELS_TABLE}"
    if limit := limits.channel_connections:
        yield from _look_up_held(CHANNELS_TABLE)
        yield from (f"acl too_many sc1_conn_cur{held} gt {limit}" for held in ("", ",add(sess.held)"))
        yield from _reject(Resource.CHANNEL_CONNECTIONS, "too_many")
    if rate := limits.channel_connections_per_second:
        # A connection that has ended keeps one of the host's ports in TIME-WAIT for a minute.
        yield from _reject(Resource.BACKEND_PORTS, f"{{ sc1_gpc0_rate ge {rate * _PORTS_SECONDS} }}")
        yield "tcp-request session sc-inc-gpc0(1)"


def _look_up_held(table: str) -> Iterator[str]:
    """Set sess.held to the VM's connections in old workers. Counts that no agent renews are ignored."""
    held = f"map_str_int({paths.HELD_MAP})"
    yield f"tcp-request session set-var(sess.held_until) str({HELD_UNTIL}),{held}"
    is_fresh = "{ date,sub(sess.held_until) lt 0 }"
    yield f"tcp-request session set-var(sess.held) {_SHARE},concat(/{table}),{held} if {is_fresh}"


def _reject(resource: Resource, condition: str) -> Iterator[str]:
    yield f"tcp-request session {count(resource)} if {condition}"
    yield f"tcp-request session reject if {condition}"


def _rates(limits: Limits) -> list[tuple[int, int, Rate]]:
    """Return each rate after the numbers of its table and its counter."""
    return [(*divmod(number, 2), rate) for number, rate in enumerate(limits.rates)]


def _tracked(limits: Limits) -> range:
    return range(2 if len(limits.rates) > 2 else 1)
