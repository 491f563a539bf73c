"""These functions fetch this instance's identity token, and keep a file of it fresh."""

import base64
import json
import os
import random
import re
import tempfile
import time
import urllib.parse
from typing import Optional, Tuple

from doorstep.guest.documents import Unavailable
from doorstep.guest.service import IDENTITY_PATH, Refusal, Service, backoff
from doorstep.guest.system import warn


def token_lifetime(token: str) -> int:
    """Return the seconds for which a token is valid. This goes by the issuer's clock alone, since ours may be wrong."""
    try:
        if not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", token, re.ASCII):
            raise ValueError
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "===").decode())
        return max(int(claims["exp"] - claims["iat"]), 10)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Unavailable("the answer is not an identity token") from None


def fetch_identity(service: Service, audience: str, timeout: Optional[int]) -> Tuple[str, int]:
    """Return a token and its lifetime. With no time-out, keep trying even after a refusal, and say why once."""
    path = IDENTITY_PATH + "?" + urllib.parse.urlencode({"audience": audience})
    started, pauses, said = time.monotonic(), backoff(), ""
    while True:
        try:
            token = str(service.get(path, decode=lambda body: body.decode("latin-1"))[0])
            return token, token_lifetime(token)
        except Unavailable as error:
            pause = next(pauses)
            if timeout is not None and (isinstance(error, Refusal) or time.monotonic() + pause > started + timeout):
                raise
            if timeout is None and str(error) != said:
                said = str(error)
                warn(said + "; trying again")
            time.sleep(pause)


def write_token(path: str, token: str) -> None:
    """Replace the file in one step, so that a reader always finds a whole token. Only its owner may read it."""
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(path)), prefix=".doorstep-")
    try:
        with open(descriptor, "w") as file:
            file.write(token)
        os.replace(draft, path)
    except OSError:
        os.remove(draft)
        raise


def keep_token_fresh(service: Service, audience: str, path: str) -> None:
    while True:
        token, seconds = fetch_identity(service, audience, None)
        write_token(path, token)
        # Guests that started together drift apart, and half of a token's life is left for an outage.
        time.sleep(seconds * random.uniform(0.4, 0.5))
