"""Issue and check session tokens, as AWS's IMDSv2 does. No I/O.

A token is its expiry in milliseconds, a dot, and a MAC of that expiry under the instance's own key. So nothing is
stored, and any host that can derive the key accepts it.
"""

import base64
import hmac
import re
from collections.abc import Iterable

MAX_SECONDS = 21600
_TOKEN = re.compile(r"([0-9]{1,18})\.([0-9A-F]{64})")


def issue(key: str, seconds: int, now: float) -> str:
    expiry = str(int(1000 * (now + seconds)))
    return f"{expiry}.{_mac(key, expiry)}"


def seconds_left(token: str, keys: Iterable[str], now: float) -> int | None:
    """Return None unless the token is genuine and has not expired."""
    found = _TOKEN.fullmatch(token)
    if not found or not any(hmac.compare_digest(_mac(key, found[1]), found[2]) for key in keys):
        return None
    left = int(found[1]) / 1000 - now
    return int(left) if left > 0 else None


def _mac(key: str, expiry: str) -> str:
    return hmac.new(base64.b64decode(key), expiry.encode(), "sha256").hexdigest().upper()
