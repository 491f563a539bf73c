"""A trouble keeps a host from serving all that it should. The manual explains each code."""

from enum import StrEnum, auto

from msgspec import Struct


class Code(StrEnum):
    """Programs match on these, so none may change."""

    AGENT_DOWN = auto()
    STARTING = auto()
    OVSDB_AWAY = auto()
    SOUTHBOUND_AWAY = auto()
    GUESTS_WAITING = auto()
    STOCK_AGENT = auto()
    WRONG_SECRET = auto()
    NOVA_DOWN = auto()
    NOVA_FAILING = auto()
    NOVA_REFUSING = auto()
    ISSUER_REFUSING = auto()
    FACTS_MISSING = auto()
    BINDING_MISSING = auto()
    METADATA_PORT_MISSING = auto()
    OVN_FLOWS_MISSING = auto()
    FLOWS_MISSING = auto()
    IDENTITY_MISSING = auto()
    ATTACHMENT_MISSING = auto()
    SWITCH_DOWN = auto()
    HAPROXY = auto()
    RESPONDER = auto()
    GATEWAY = auto()
    SWITCH = auto()
    FLOWS = auto()
    CONNECTIONS = auto()
    STATE_UNWRITABLE = auto()
    CONFIG_REFUSED = auto()
    CHANNELS_FILE_REFUSED = auto()
    CREDENTIALS_REFUSED = auto()
    RESTART_NEEDED = auto()
    NAME_UNRESOLVED = auto()
    CHANNEL_DOWN = auto()
    CHANNEL_CLASH = auto()
    API_CHANNEL_REFUSED = auto()


# These come from outside the host, so restarting something on it does not help.
REMOTE = frozenset(
    (
        *(Code.NOVA_DOWN, Code.NOVA_FAILING, Code.NOVA_REFUSING, Code.WRONG_SECRET, Code.ISSUER_REFUSING),
        *(Code.SOUTHBOUND_AWAY, Code.BINDING_MISSING, Code.METADATA_PORT_MISSING),
        *(Code.NAME_UNRESOLVED, Code.CHANNEL_DOWN, Code.CHANNEL_CLASH, Code.API_CHANNEL_REFUSED),
    )
)


# Every port passes through these as it comes and goes.
_OF_A_PLUG = Code.FACTS_MISSING, Code.BINDING_MISSING, Code.METADATA_PORT_MISSING


def grace_seconds(code: Code | None) -> float:
    """A trouble is logged, and told to Neutron, only once it has lasted this long."""
    return 5.0 if code in _OF_A_PLUG else 1.0


class Trouble(Struct, frozen=True, omit_defaults=True):
    code: Code
    message: str
    # This is the channel, DNS name or database that it is about, if it is about one.
    subject: str = ""
