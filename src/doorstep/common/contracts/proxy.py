"""HAProxy, the responder and the commands agree on these facts about a request."""

from enum import StrEnum

# HAProxy sets these on requests to the responder.
GUEST_HEADER = "X-Doorstep-Guest"
RETRY_HEADER = "X-Doorstep-Retry"
# Where Nova has several addresses, this has the number of the one that was tried, or is to be tried next.
TURN_HEADER = "X-Doorstep-Turn"
# The responder gives up with this status. HAProxy would retry a 503, so it turns this into one itself.
GAVE_UP = 599
# These statuses say that Nova or the responder is out of reach, not what it answered.
AWAY = (502, 503, 504, GAVE_UP)

# cloud-init waits 10 s, of which HAProxy may have spent 2 on a connection attempt.
HOLD_SECONDS = 7.0
MAX_WAIT_SECONDS = 300

# Nova's addresses are checked this often while guests need them. An idle host makes one check in each rest.
CHECK_SECONDS, REST_SECONDS = 5, 75

SIGNATURE_HEADER = "X-Instance-ID-Signature"
# While the shared secret is being rotated, HAProxy adds the other secret's signature in this header.
SECOND_SIGNATURE_HEADER = "X-Doorstep-Second-Signature"
# HAProxy then retries a 403, so the responder says with this status that Nova refused both.
REFUSED_BOTH = 598
# The two signatures are tried in this order. Behind one address, some of Nova's servers may have each
# secret, and plain alternation could keep missing in step with a round robin.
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
