"""What a guest does and sees under a metadata policy."""

import contextlib
import socket

from lab.system import inside

TOKEN_PATH, TOKEN, TTL = "/latest/api/token", "X-aws-ec2-metadata-token", "X-aws-ec2-metadata-token-ttl-seconds"
USER_DATA = "/openstack/latest/user_data"
RECOMMENDED = {"refuse_proxied": True, "hop_limit": 1}
# This turns every guard on, and lets a stock image boot.
EVERY_GUARD = {"refuse_proxied": True, "hop_limit": 1, "tokens": "after_boot", "user_data": "boot"}
_ALL_PROTOCOLS = socket.htons(3)
# A frame has its hop limit at this offset, by EtherType.
_FIELDS = {b"\x08\x00": 22, b"\x86\xdd": 21}


def token_of(guest, seconds=600, **options):
    """The header that carries a new session token."""
    answer = guest.request(TOKEN_PATH, "PUT", headers={TTL: str(seconds)}, **options)
    assert answer.status == 200, answer.text
    return {TOKEN: answer.text}


def refuser(answer):
    """The guard that an answer's body names, or None if no guard refused."""
    before, _, rest = answer.body.partition(b"(")
    return rest.partition(b")")[0].decode() if before == b"Refused by the metadata policy " else None


class Wiretap:
    """Keeps the IP frames that arrive on a guest's NIC."""

    def __init__(self, guest):
        with inside(guest.namespace):
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _ALL_PROTOCOLS)
        self._socket.bind((guest.device, 3))
        self._socket.setblocking(False)
        self._frames = []

    def hop_limits(self, text):
        """The hop limit of each frame that has held this text since `forget`."""
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (_, _, kind, _, _) = self._socket.recvfrom(65535)
                if kind != socket.PACKET_OUTGOING and frame[12:14] in _FIELDS:
                    self._frames.append(frame)
        return [frame[_FIELDS[frame[12:14]]] for frame in self._frames if text in frame]

    def forget(self):
        self.hop_limits(b"")
        self._frames.clear()

    def close(self):
        self._socket.close()
