"""Judge a request by its guest's metadata policy. No I/O."""

import re
from collections.abc import Container, Iterable
from enum import Enum, auto
from urllib.parse import unquote

from msgspec import Struct

from doorstep.common.contracts import issuance
from doorstep.common.contracts.guards import AUDITED, TOKEN_HEADER, Guard, Setting, settings_of
from doorstep.common.model.policy import Policy

TOKEN_PATH = "/latest/api/token"
USER_DATA_NAMES = ("user_data", "user-data")
# Nova keeps injected files under `content`.
SECRET_NAMES = (*USER_DATA_NAMES, "password", "vendor_data", "content")
REASONS = {
    Guard.ENABLED: "metadata is turned off for this port",
    Guard.REFUSE_PROXIED: "the request came through a proxy, or names another host",
    Guard.TOKENS: f"the request needs a valid {TOKEN_HEADER}, which PUT {TOKEN_PATH} returns",
    Guard.USER_DATA: "user data is served only while the instance boots",
    Guard.IDENTITY: "identity tokens are off, or are for the VM itself and not for its containers",
    Guard.HOP_LIMIT: "the VM forwarded the request, as for a container, and this answer may not travel so far",
}
_TOKEN_PATH = re.compile(r"/+latest/+api/+token/*")
_OWN_ADDRESS = re.compile(r"169\.254\.169\.254(:\d*)?|\[?fe80:[0:]*:a9fe:a9fe(%[\w.%-]*)?(\](:\d*)?)?|", re.ASCII)
# Some clients send back whatever their PUT got, an error page too. That is no token, rather than a wrong one.
_LIKE_A_TOKEN = re.compile(r"[\w.+/=-]+", re.ASCII)


class Kind(Enum):
    """A request is for one of these."""

    NOVA = auto()
    SESSION_TOKEN = auto()
    IDENTITY = auto()
    # This is any other path below /doorstep/.
    OWN = auto()


class Request(Struct, frozen=True):
    # This is as the guest spelled it, without the query.
    path: str
    host: str = ""
    # These are the names, in lower case, of the headers that show a proxy.
    proxy_headers: frozenset[str] = frozenset()
    token: str = ""
    has_valid_token: bool = False
    is_booting: bool = True
    # The guest plainly forwarded it this many times. A sender can hide that, but not from the reply's hop limit.
    hops: int = 0

    @property
    def kind(self) -> Kind:
        if self.path.startswith("/doorstep/"):
            return Kind.IDENTITY if self.path.removesuffix("/") == issuance.GUEST_PATH else Kind.OWN
        return Kind.SESSION_TOKEN if _TOKEN_PATH.fullmatch(self.path) else Kind.NOVA


class Verdict(Struct, frozen=True):
    refused_by: Guard | None = None
    # The answer must leave with this hop limit, unless it is 0.
    hop_limit: int = 0
    # These settings are off, and would have stopped the request.
    would_stop: tuple[Setting, ...] = ()


def judge(request: Request, policy: Policy, aliases: Container[str]) -> Verdict:
    kind, is_on = request.kind, settings_of(policy)
    is_proxied = bool(request.proxy_headers) or not _is_own_host(request.host.lower(), aliases)
    lacks_token = not request.has_valid_token and kind != Kind.SESSION_TOKEN
    is_secret = kind in (Kind.SESSION_TOKEN, Kind.IDENTITY) or names_any(request.path, SECRET_NAMES)
    stops = {
        # Doorstep's own paths stay open, and so must the way to a token where they need one.
        Setting.DISABLED: kind != Kind.OWN and (kind != Kind.SESSION_TOKEN or policy.tokens == "optional"),
        Setting.REFUSE_PROXIED: is_proxied,
        Setting.TOKENS_REQUIRED: lacks_token,
        Setting.TOKENS_AFTER_BOOT: lacks_token and not request.is_booting,
        Setting.USER_DATA_BOOT: is_secret and not request.is_booting and names_any(request.path, USER_DATA_NAMES),
        Setting.HOP_LIMIT: is_secret and kind != Kind.IDENTITY and request.hops >= max(1, policy.hop_limit),
    }
    stopping = {each.guard for each in is_on if stops[each]}
    hop_limit = _identity_hop_limit(policy) if kind == Kind.IDENTITY else policy.hop_limit if is_secret else 0
    if kind == Kind.IDENTITY and (policy.identity == "off" or 0 < hop_limit <= request.hops):
        stopping.add(Guard.HOP_LIMIT if policy.identity == "containers" else Guard.IDENTITY)
    # As on AWS, no token is sent through a proxy, and a wrong one is refused even where none is needed.
    is_forwarded = "x-forwarded-for" in request.proxy_headers
    if (kind == Kind.IDENTITY and is_proxied) or (kind == Kind.SESSION_TOKEN and is_forwarded):
        stopping.add(Guard.REFUSE_PROXIED)
    if lacks_token and _LIKE_A_TOKEN.fullmatch(request.token):
        stopping.add(Guard.TOKENS)
    if refuser := next((each for each in Guard if each in stopping), None):
        return Verdict(refuser)
    would_stop = tuple(each for each in AUDITED if stops[each] and each not in is_on)
    return Verdict(None, hop_limit, would_stop)


def _identity_hop_limit(policy: Policy) -> int:
    """An owner who lets containers have tokens means it, even if they are to get no other secret."""
    return policy.hop_limit and max(policy.hop_limit, 2) if policy.identity == "containers" else 1


def names_any(path: str, names: Iterable[str]) -> bool:
    """No slash or dot that Nova removes can make a name that is not there, so only escapes matter.

    A proxy in front of Nova may undo one layer of them, and Nova another.
    """
    layers = [path]
    while len(layers) < 4 and "%" in layers[-1]:
        layers.append(unquote(layers[-1], "latin-1"))
    spellings = " ".join(layers).lower()
    return any(name in spellings for name in names)


def _is_own_host(host: str, aliases: Container[str]) -> bool:
    return bool(_OWN_ADDRESS.fullmatch(host)) or re.sub(r"\.?(:\d*)?$", "", host, count=1) in aliases
