"""The flows turn an address into an identity, and only the agent knows when that stops being true.

So HAProxy and the responder serve nothing new unless the agent holds a lease. A renewal names a moment,
so one that arrives late lengthens nothing.
"""

import time

# Nova and Neutron take three times as long to pass a NIC's address to another VM.
LEASE_SECONDS = 0.4
# A request waits this long for a lease, and then gets 503.
WAIT_SECONDS = 30

# HAProxy's rules cannot read the uptime. So its table has each beat of the wall clock in which the agent has
# vouched, and the lease holds in that one and the next. Entries expire by a steady clock, whatever the wall clock does.
TABLE, BEAT_SECONDS = "lease", LEASE_SECONDS / 2
BEAT_MS = round(1000 * BEAT_SECONDS)


def now() -> float:
    """Return the host's uptime, which all processes share and no step of the clock changes."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def beat() -> int:
    return int(time.time() / BEAT_SECONDS)


def exemption(listener: str) -> str:
    """grants.map has this key for each channel that goes on without a lease."""
    return f"unleased/{listener}"
