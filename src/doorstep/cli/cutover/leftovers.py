"""Find and remove what a stock OVN metadata agent makes for each network, all of which outlives it.

That is a namespace ovnmeta-NETWORK with an HAProxy in it, and a veth from there to the integration bridge.
"""

import contextlib
import os
import select
import signal
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from doorstep.common import syscalls
from doorstep.common.model.switch import Switch
from doorstep.hypervisor import commands, links, netns

_PREFIX = "ovnmeta-"
_EXIT_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Leftover:
    interface: str
    # None if it is mounted only in the stock agent's container.
    namespace: str | None


def of_network(network_id: str) -> Leftover:
    return Leftover(f"tap{network_id[:10]}0", _PREFIX + network_id)


def find(switch: Switch, holders: Iterable[str] = ()) -> list[Leftover]:
    """`holders` are interfaces that are known to carry a metadata port."""
    found: dict[str, str | None] = dict.fromkeys(name for name in holders if name in switch.interfaces)
    for path in netns.DIRECTORY.glob(f"{_PREFIX}*"):
        interface = of_network(path.name.removeprefix(_PREFIX)).interface
        on_switch = switch.interfaces.get(interface)
        if links.exists(interface) if on_switch is None else not on_switch.vm_id:
            found[interface] = path.name
    return [Leftover(*each) for each in sorted(found.items())]


def proxies(leftovers: Collection[Leftover]) -> list[int]:
    """Return the HAProxy processes in their namespaces, and nothing else that may be running there."""
    namespaces = set()
    for name in filter(None, (each.namespace for each in leftovers)):
        with contextlib.suppress(OSError):
            namespaces.add(f"net:[{(netns.DIRECTORY / name).stat().st_ino}]")
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") in namespaces and (process / "comm").read_bytes() == b"haproxy\n":
                found.append(int(process.name))
    return sorted(found)


def remove(leftovers: Collection[Leftover]) -> None:
    for pid in proxies(leftovers):
        with contextlib.suppress(ProcessLookupError), open(syscalls.pidfd_open(pid), "rb", buffering=0) as handle:
            for number in (signal.SIGTERM, signal.SIGKILL):
                syscalls.pidfd_send_signal(handle.fileno(), number)
                if select.select([handle], [], [], _EXIT_SECONDS)[0]:
                    break
    with_namespace = [each for each in leftovers if each.namespace]
    links.delete([each.interface for each in with_namespace])
    for each in with_namespace:
        commands.run(["ip", "netns", "delete", str(each.namespace)])
