"""What a new HAProxy worker is told of the old ones."""

import contextlib
from collections.abc import Iterator

from doorstep.agent.host.old_workers import OldWorkers
from doorstep.agent.plan.haproxy.config import NO_HANDOVER, ProxyConfig
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.common.model.channels import Endpoint
from doorstep.hypervisor.haproxy_master import Master, map_lines
from doorstep.hypervisor.state import StateDirectory

# These are places in a line of `show servers state`.
_BACKEND, _NAME, _ADDRESS, _STATE, _PORT = 1, 3, 4, 5, 18
_DOWN = "0"
# The later fields would override the new configuration's TLS and check port.
_FIELDS = 20


@contextlib.contextmanager
def handing_over(
    master: Master, old_workers: OldWorkers, directory: StateDirectory, config: ProxyConfig
) -> Iterator[None]:
    """Reload within this. What cannot be read or written is left out, since the reload matters more."""
    with contextlib.suppress(HostError):
        down = "".join(_down_servers(master.ask("@1 show servers state"), config))
        directory.write(paths.SERVER_STATES, NO_HANDOVER[paths.SERVER_STATES] + down.encode())
        directory.write(paths.HELD_MAP, "".join(map_lines(old_workers.held_after_reload())).encode())
    try:
        yield
    finally:
        # A later start must not take these for news.
        with contextlib.suppress(HostError):
            for name, blank in NO_HANDOVER.items():
                directory.write(name, blank)


def _down_servers(listing: str, config: ProxyConfig) -> Iterator[str]:
    """HAProxy matches servers by name, and a name passes to another address when the list changes."""
    down = {}
    for words in map(str.split, listing.splitlines()):
        if len(words) >= _FIELDS and words[_STATE] == _DOWN:
            down[words[_BACKEND], str(Endpoint(words[_ADDRESS], int(words[_PORT])))] = words[:_FIELDS]
    for backend, servers in config.servers.items():
        for name, address in servers.items():
            if found := down.get((backend, address)):
                yield " ".join([*found[:_NAME], name, *found[_NAME + 1 :]]) + "\n"
