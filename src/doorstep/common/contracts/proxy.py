"""What HAProxy, the responder and the commands agree on about a request."""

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
