"""A host's HAProxy and the issuer agree on these facts about a request for an identity token."""

# A guest asks its host at the first path, and the host asks the issuer at the second, with the guest's query.
GUEST_PATH, ISSUER_PATH = "/doorstep/v1/identity", "/v1/token"
# The host says in these who is asking.
PORT_HEADER, INSTANCE_HEADER = "X-Doorstep-Port", "X-Doorstep-Instance"
PROJECT_HEADER, NETWORK_HEADER = "X-Doorstep-Project", "X-Doorstep-Network"

MAX_AUDIENCE_LENGTH = 255
# This leaves room to escape every character of the longest audience.
MAX_QUERY_LENGTH = 1024
TOKEN_SECONDS = 600
# The issuer gives up on Neutron and Nova after this, and the host on the issuer a little later.
LOOKUP_SECONDS = 8
