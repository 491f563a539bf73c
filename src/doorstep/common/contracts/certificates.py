"""This is what the agent, the issuer and the commands know of a certificate's file."""

import time

from msgspec import Struct


class Certificate(Struct, frozen=True):
    file: str
    # It is valid between these Unix times. Both are 0 if its fault hides them.
    starts: int = 0
    ends: int = 0
    fault: str = ""

    def fault_at(self, now: float) -> str:
        if self.fault:
            return f"{self.file}: {self.fault}"
        if now < self.starts:
            return f"{self.file}: the certificate is not valid until {written_time(self.starts)}"
        return f"{self.file}: the certificate expired at {written_time(self.ends)}" if now > self.ends else ""


def written_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))
