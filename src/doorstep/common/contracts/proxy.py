"""HAProxy, the responder and the commands agree on these facts about a request."""

from enum import StrEnum

# Python reads the statistics of these sections of HAProxy's configuration.
METADATA, NOVA, RESPONDER, ISSUER = "metadata", "nova", "responder", "issuer"
FROM_RESPONDER, FROM_PROBES = "from_responder", "from_probes"
METADATA_TABLE, CHANNELS_TABLE, USAGE_TABLE = "rate0", "channel_connections", "usage"

# HAProxy tells the responder the guest's key and its own address. A question from one of the commands has no address.
GUEST_HEADER, SOURCE_HEADER = "X-Doorstep-Guest", "X-Doorstep-Source"
# This is the address that the connection came to, which shows whether the guest forwarded it.
DESTINATION_HEADER = "X-Doorstep-Destination"
# Where Nova has several addresses, this has UP:REQUESTS for each, as in "1:3,0:0".
LOAD_HEADER = "X-Doorstep-Load"
# A request that falls to `hold` has this Host unless Nova has failed it.
UNTRIED = "untried"
# The responder names one of Nova's addresses in this.
ADDRESS_HEADER = "X-Doorstep-Nova"
# The responder's answer tells HAProxy of a hop limit, and of what to log.
HOPS_HEADER, REFUSED_HEADER, WOULD_STOP_HEADER = "X-Doorstep-Hops", "X-Doorstep-Refused", "X-Doorstep-Would-Stop"

SIGNATURE_HEADER = "X-Instance-ID-Signature"
# Nova gets only these of a guest's headers.
HEADERS_FOR_NOVA = ("accept", "content-length", "content-type", "if-none-match", "transfer-encoding", "user-agent")
# Line, headers and body together. Nova's only POST is a password of about 1 KiB.
MAX_REQUEST_BYTES = 16384
# The largest user data is smaller than the first. A connection is closed once it has carried the second, so that
# what a guest has left unread never keeps such an answer out of HAProxy's buffer.
LARGE_ANSWER_BYTES, UNREAD_BYTES = 50_000, 16_000

UNAVAILABLE, TOO_MANY = "Metadata is not available yet. Try again.", "Too many requests."
# `hold` gives up with this status, since HAProxy would take a 503 for Nova's, and repeat the request.
GAVE_UP = 599
# These statuses say that Nova or the responder is out of reach, not what it answered.
AWAY = (502, 503, 504, GAVE_UP)

# cloud-init waits 10 s, of which HAProxy may have spent 2 on a connection attempt.
HOLD_SECONDS = 7.0
MAX_WAIT_SECONDS = 300
# Nova's addresses are checked this often while guests need them. An idle host makes one check in each rest.
CHECK_SECONDS, REST_SECONDS = 5, 75
# During a rotation, the two signatures are tried in this order. Behind one address, some of Nova's servers may have
# each secret, and plain alternation could keep missing in step with a round robin.
SIGNATURE_ORDER = (0, 1, 1, 0, 0, 1, 1, 0, 0, 1)


class Resource(StrEnum):
    """A metric counts how often each of these was at its limit."""

    NOVA_PLACES = "nova_places"
    NOVA_RETRIES = "nova_retries"
    CHANNEL_CONNECTIONS = "channel_connections"
    BACKEND_PORTS = "backend_ports"
    LONG_POLLS = "long_polls"
    RESPONDER = "responder"
    ACCESS_LOG = "access_log"
    OLD_WORKERS = "old_workers"
    RESOLVER_THREADS = "resolver_threads"
    IDENTITY_TOKENS = "identity_tokens"


# HAProxy counts each of these in a variable of that name.
LIMITED_BY_HAPROXY = Resource.CHANNEL_CONNECTIONS, Resource.BACKEND_PORTS
COUNTERS = "delayed", "refused", "lease_waits", *LIMITED_BY_HAPROXY


def frontend_of(port: int) -> str:
    """A run of ports with the same channels has one frontend, named for its first."""
    return f"port_{port}"


def places_per_vm(nova_concurrency: int) -> int:
    """The short way has as many for all guests together, and a project twice as many in the responder."""
    return max(1, nova_concurrency // 4)
