"""Name the files and sockets in the state folder, and the locks."""

AGENT_SOCKET = "agent.sock"
HAPROXY_CONFIG = "haproxy.cfg"
HAPROXY_SOCKET = "haproxy.sock"
HAPROXY_SCRIPT = "haproxy.lua"
UNAVAILABLE_PAGE = "unavailable.http"
# A worker reads a map's fields by their places, so a map whose fields change needs a new name.
SLOTS_MAP = "slots.map"
GRANTS_MAP = "grants.map"
HELD_MAP = "held.map"
SERVER_STATES = "servers.state"
CERTIFICATES = "certificates"
RESPONDER_SOCKET = "responder.sock"
RESPONDER_TABLE = "responder.v1.jsonl"
LAST_GOOD_CHANNELS = "channels.v1.toml"
RESOLVED_NAMES = "names.v1.json"
NOVA_PINS = "pins.v1.json"
EARLIER_LIVENESS = "liveness.v1.json"
GUARDS_MEMORY = "guards.v1.json"
PASSWORDS = "passwords.v1"
SAVED_REPORT = "report.v1.json"
# These outlast the processes. All else in the folder is made again at each start.
STORED = LAST_GOOD_CHANNELS, RESOLVED_NAMES, NOVA_PINS, EARLIER_LIVENESS, GUARDS_MEMORY, PASSWORDS, SAVED_REPORT

# This is HAProxy's root directory. It holds the sockets between HAProxy and the responder.
JAIL = "jail"
DOCUMENTS_SOCKET = "documents.sock"
RETRY_SOCKET = "hold.sock"
LOG_SOCKET = "log.sock"
NOVA_SOCKET = "nova.sock"
PAUSE_SOCKET = "pause.sock"
PROBE_SOCKET = "probe.sock"
ISSUER_SOCKET = "issuer.sock"
RESOLVER_SOCKET = "resolver.sock"

# While `doorstep takeover` has this lock, the agent may start beside a stock agent.
TAKEOVER_LOCK = "takeover"

# The agent takes this lock in the local OVSDB, so that two agents with different state folders meet.
AGENT_LOCK = "doorstep_agent"
