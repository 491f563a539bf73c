"""What keeps a host from serving all that it should. The manual explains each code."""

from enum import StrEnum, auto

from msgspec import Struct


class Code(StrEnum):
    """Programs match on these, so none may change."""

    AGENT_DOWN = auto()
    STARTING = auto()
    OVSDB_AWAY = auto()
    SOUTHBOUND_AWAY = auto()
    TRIPWIRES_DOWN = auto()
    STOCK_AGENT = auto()
    WRONG_SECRET = auto()
    NOVA_DOWN = auto()
    NOVA_FAILING = auto()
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


class Trouble(Struct, frozen=True):
    code: Code
    message: str
