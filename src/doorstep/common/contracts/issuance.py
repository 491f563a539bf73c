"""A host's HAProxy and the issuer agree on these facts about a request for an identity token."""

from doorstep.common.contracts.identity import Identity

# A guest asks its host at the first path, and the host asks the issuer at the second, with the guest's query.
GUEST_PATH, ISSUER_PATH = "/doorstep/v1/identity", "/v1/token"
# The commands learn here whether the issuer would sign. The header is "host" if the cause is not one guest's.
CHECK_PATH, FAULT_HEADER = "/v1/check", "X-Doorstep-Fault"
# The host says in these who is asking.
PORT_HEADER, INSTANCE_HEADER = "X-Doorstep-Port", "X-Doorstep-Instance"
PROJECT_HEADER, NETWORK_HEADER = "X-Doorstep-Project", "X-Doorstep-Network"

MAX_AUDIENCE_LENGTH = 255
# This leaves room to escape every character of the longest audience.
MAX_QUERY_LENGTH = 1024
TOKEN_SECONDS = 600
# The issuer gives up on Neutron and Nova after this, and the host on the issuer a little later.
LOOKUP_SECONDS = 8


def claim_headers(guest: Identity) -> dict[str, str]:
    return {
        PORT_HEADER: guest.port_id,
        INSTANCE_HEADER: guest.confirmed_instance_id,
        PROJECT_HEADER: guest.project_id,
        NETWORK_HEADER: guest.network_id,
    }
