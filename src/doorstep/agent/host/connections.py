"""List and cut the gateway's TCP connections, as its kernel sees them.

The kernel sees every HAProxy worker's, idle ones and closed ones with unsent data included.
"""

from collections.abc import Iterable, Sequence

from doorstep.agent.plan.revocation import Connection
from doorstep.common.model.addresses import slot_of
from doorstep.hypervisor import commands

_PER_COMMAND = 200


def list_connections(namespace: str) -> list[Connection]:
    connections = []
    for line in commands.run(["ss", "-Htan"], namespace=namespace).splitlines():
        status, _, _, local, remote = line.split()[:5]
        peer, _, peer_port = remote.rpartition(":")
        peer = peer.partition("%")[0].strip("[]")
        if (slot := slot_of(peer)) is not None:
            port = int(local.rpartition(":")[2])
            connections.append(Connection(slot, port, peer, int(peer_port), status != "TIME-WAIT"))
    return connections


def abort(namespace: str, connections: Sequence[Connection], spared: Iterable[Connection] = ()) -> None:
    """Cut the connections. This does nothing on a kernel without CONFIG_INET_DIAG_DESTROY."""
    # One test covers all of a guest's connections to a port, unless some are another channel's.
    mixed = {(each.peer, each.port) for each in spared if each.is_open}
    ends = sorted(
        {
            f"( dst [{each.peer}] and sport = :{each.port}"
            + (f" and dport = :{each.peer_port} )" if (each.peer, each.port) in mixed else " )")
            for each in connections
        }
    )
    for start in range(0, len(ends), _PER_COMMAND):
        tests = ends[start : start + _PER_COMMAND]
        # From a file, ss takes no filter longer than 1 KiB.
        commands.run(["ss", "-HtnK", " or ".join(tests)], namespace=namespace, accept=(0, 1))
