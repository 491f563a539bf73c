"""Keep the veth pairs in the host's own namespace."""

import socket
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from doorstep.common.contracts.devices import OUTER_VETH
from doorstep.common.model.addresses import USUAL_MTU
from doorstep.hypervisor.commands import ip

# Called with the names of links just before they are made.
Release = Callable[[Collection[str]], None]

# Links are deleted by group, since each deletion on its own waits tens of milliseconds in the kernel.
_DOOMED_GROUP = 0x0D005
_MOST_MTU = 65535


def link_mtu(datapath_type: str, largest_on_switch: int) -> int:
    """Return an MTU that is large enough for any frame that can enter the switch.

    The userspace datapath allocates 32 such frames each time it polls a link, so there it is no larger.
    """
    return _MOST_MTU if datapath_type == "system" else min(max(largest_on_switch, USUAL_MTU), _MOST_MTU)


def exists(name: str) -> bool:
    try:
        return socket.if_nametoindex(name) > 0
    except OSError:
        return False


def has_ipv6() -> bool:
    """Return False on a kernel that was built without IPv6, or booted with ipv6.disable=1."""
    return Path("/proc/sys/net/ipv6").exists()


def raise_lines(name: str, mtu: int) -> list[str]:
    no_link_local = " addrgenmode none" if has_ipv6() else ""
    return [f"link set {name} mtu {mtu} arp off{no_link_local}", f"link set {name} up"]


def deafen(name: str) -> None:
    """On the userspace datapath the host's own stack also hears a port's frames. Make it drop them."""
    Path(f"/proc/sys/net/ipv4/conf/{name}/rp_filter").write_text("1")
    ipv6 = Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6")
    if ipv6.exists():
        ipv6.write_text("1")


def delete(names: Collection[str]) -> None:
    if present := [name for name in names if exists(name)]:
        ip(
            [
                *(f"link set {name} group {_DOOMED_GROUP}" for name in present),
                f"link delete group {_DOOMED_GROUP}",
            ]
        )


class Links:
    """Pairs are named by their outer end."""

    def __init__(self) -> None:
        self._present = {name for _, name in socket.if_nameindex() if name.startswith(OUTER_VETH)}
        # Those that this process has seen through to the end.
        self._ready: set[str] = set()
        self._mtu = 0

    def recheck(self, outer: str) -> None:
        """Have this pair checked again."""
        self._ready.discard(outer)

    def add(self, pairs: Mapping[str, str], mtu: int, release: Release) -> None:
        if mtu != self._mtu:
            self._mtu, self._ready = mtu, set()
        new = {outer: pairs[outer] for outer in sorted(pairs.keys() - self._ready)}
        missing = {outer: inner for outer, inner in new.items() if not exists(outer)}
        release([*missing, *missing.values()])
        lines = []
        for outer, inner in new.items():
            if outer in missing:
                shape = f"mtu {mtu} numtxqueues 1 numrxqueues 1"
                lines.append(f"link add {outer} {shape} type veth peer name {inner} {shape}")
            lines += raise_lines(outer, mtu) + raise_lines(inner, mtu)
        self._present.update(new)
        ip(lines)
        for name in (*new, *new.values()):
            deafen(name)
        self._ready.update(new)

    def keep_only(self, pairs: Mapping[str, str]) -> None:
        unwanted = self._present - pairs.keys()
        delete(unwanted)
        self._present -= unwanted
        self._ready -= unwanted
