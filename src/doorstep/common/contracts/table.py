"""What the agent, HAProxy and the responder agree on.

The responder's table has sections, each a dictionary. An update is one line of JSON,
{SECTION: {KEY: value, or null to remove it}}, with "reset": true if it replaces the whole table.
The agent appends updates to a file, for the responder's next start, and sends them over a socket.
"""

from typing import Any

Json = dict[str, Any]

SETTINGS, GUESTS, TRUNKS, CHANNELS, GRANTS = SECTIONS = ("settings", "guests", "trunks", "channels", "grants")

# Set by HAProxy on requests to the responder.
GUEST_HEADER = "X-Doorstep-Guest"
RETRY_HEADER = "X-Doorstep-Retry"
# The responder's "I gave up". HAProxy would retry a 503, so it turns this into one itself.
GAVE_UP = 599
# The statuses that say Nova or the responder is out of reach, not what it answered.
AWAY = (502, 503, 504, GAVE_UP)

# cloud-init waits 10 s, of which HAProxy may have spent 2 on a connection attempt.
HOLD_SECONDS = 7.0
MAX_WAIT_SECONDS = 300

_MAX_PROXY_IDENTITY = 127


def grant_to_all(listener: str) -> str:
    return f"{listener}/*"


def grant_to(listener: str, network_id: str, project_id: str) -> str:
    return f"{listener}/{network_id}/{project_id}"


def proxy_identity(instance_id: str, project_id: str, port_id: str) -> str:
    """The PROXY v2 unique ID. An ID that does not fit is left empty, since a cut one could mislead."""
    for fields in ((instance_id, project_id, port_id), (instance_id, "", port_id), ("", "", port_id)):
        if len(identity := ",".join(fields)) <= _MAX_PROXY_IDENTITY:
            return identity
    return ",,"
