"""Keep the signing keys. Each is a file whose name says when it begins to sign, so issuers need share nothing else.

A key is published from the moment that it exists, and until an hour after the next has taken over.
"""

import base64
import calendar
import contextlib
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from doorstep.common.config import files
from doorstep.common.errors import InputError
from doorstep.common.model import text

LOG = logging.getLogger(__name__)
ALGORITHM = "RS256"
DAY = 86400
# This covers a token's life, and every verifier's leeway.
KEPT_SECONDS = 3600
_NAME = "%Y%m%dT%H%M%SZ.pem"
_BITS, _MAX_BYTES = 2048, 16384


@dataclass(frozen=True, slots=True)
class Key:
    starts: int
    private: rsa.RSAPrivateKey
    # This is the public half, as a JWK.
    public: Mapping[str, str]

    def sign(self, claims: dict[str, Any]) -> str:
        return jwt.encode(claims, self.private, ALGORITHM, {"kid": self.public["kid"]})


def in_use(starts: Sequence[int], now: float) -> Sequence[int]:
    """Return those of the sorted start times whose keys are published."""
    settled = sum(each <= now - KEPT_SECONDS for each in starts)
    return starts[max(settled - 1, 0) :]


def next_start(newest: int, now: float, rotation_days: int) -> int | None:
    """Return when a key that is made now should begin to sign, or None if it is too early to make one.

    The answer is a midnight, so issuers that share the folder ask for one name, and only one of them gets it.
    """
    start = max(newest // DAY + rotation_days, int(now) // DAY + 2) * DAY
    return start if rotation_days and newest <= now and start - now <= 2 * DAY else None


def add_key(folder: Path, starts: int) -> Path:
    """Raise FileExistsError if a key begins at that time already."""
    pem = rsa.generate_private_key(65537, _BITS).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = folder / time.strftime(_NAME, time.gmtime(starts))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".new-") as draft:
        draft.write(pem)
        draft.flush()
        os.fsync(draft.fileno())
        if os.geteuid() == 0:
            # The issuer's own account must be able to read a key that root adds.
            os.fchown(draft.fileno(), folder.stat().st_uid, folder.stat().st_gid)
        os.link(draft.name, path)
    return path


def list_keys(folder: Path) -> dict[int, Path]:
    """Return the key files by their start times, in order."""
    found = {}
    for path in folder.glob("[!.]*.pem"):
        try:
            found[calendar.timegm(time.strptime(path.name, _NAME))] = path
        except ValueError:
            raise InputError(f"{path}: a key's name is the time at which it begins, as 20270131T000000Z.pem") from None
    return dict(sorted(found.items()))


def read_key(starts: int, path: Path) -> Key:
    data = files.read(path, _MAX_BYTES)
    try:
        private = serialization.load_pem_private_key(text.decode(data).encode(), None)
    except (InputError, ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path}: holds no unencrypted private key in PEM") from None
    if not isinstance(private, rsa.RSAPrivateKey) or private.key_size < _BITS:
        raise InputError(f"{path}: must be an RSA key of at least {_BITS} bits")
    public = private.public_key()
    der = public.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    key_id = base64.urlsafe_b64encode(hashlib.sha256(der).digest()).rstrip(b"=").decode()
    numbers = jwt.algorithms.RSAAlgorithm.to_jwk(public, as_dict=True)
    # Google refuses a key with any other member.
    jwk = {"kty": "RSA", "use": "sig", "alg": ALGORITHM, "kid": key_id, "n": numbers["n"], "e": numbers["e"]}
    return Key(starts, private, jwk)


class Keys:
    """A folder that is damaged or emptied changes nothing: the last good keys stay in use."""

    def __init__(self, folder: Path, now: float) -> None:
        self.published: Sequence[Key] = ()
        self._folder, self._watch = folder, files.FileWatch()
        if not list_keys(folder):
            # The first key has one name everywhere, in case several issuers start together.
            self._add(0)
        self.follow(now)

    def signer(self, now: float) -> Key:
        """While no key has begun, as after a step of the clock, the earliest signs."""
        return next((key for key in reversed(self.published) if key.starts <= now), self.published[0])

    def follow(self, now: float) -> None:
        found = list_keys(self._folder)
        if not found:
            raise InputError(f"{self._folder} has no key")
        wanted = {starts: found[starts] for starts in in_use(list(found), now)}
        if self._watch.has_changed(wanted.values()) or not self.published:
            try:
                self.published = [read_key(*each) for each in wanted.items()]
            except InputError:
                self._watch.retry()
                raise
            LOG.info("publishing the keys %s", ", ".join(path.name for path in wanted.values()))

    def rotate_if_due(self, now: float, rotation_days: int) -> None:
        # A key that was made under a fast clock must not hold up rotation until its day comes.
        if found := {starts: path for starts, path in list_keys(self._folder).items() if starts <= now + 3 * DAY}:
            starts, path = found.popitem()
            # The first key's name has no date, so its age is that of its file.
            made = int(path.stat().st_mtime)
            if due := next_start(starts or (made if made <= now + DAY else 0), now, rotation_days):
                self._add(due)

    def _add(self, starts: int) -> None:
        with contextlib.suppress(FileExistsError):
            LOG.info("made the key %s", add_key(self._folder, starts))
