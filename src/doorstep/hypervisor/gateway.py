"""The gateway is a namespace with a veth. It holds the two metadata addresses and nothing else."""

import array
import fcntl
import hashlib
import os
import secrets
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from doorstep.common.contracts.devices import GATEWAY_DEVICE, GATEWAY_PORT
from doorstep.common.model import addresses
from doorstep.common.model.addresses import USUAL_MTU
from doorstep.common.model.difference import edits
from doorstep.hypervisor import commands, links, netns

_SYSCTLS = {
    # The responder binds UDP channels' ports after it has given up root.
    "ipv4/ip_unprivileged_port_start": "0",
    "ipv4/ip_local_port_range": f"{addresses.FIRST_OWN_PORT} 65535",
    "ipv4/ip_forward": "0",
    "ipv4/tcp_no_metrics_save": "1",
    f"ipv6/conf/{GATEWAY_DEVICE}/disable_ipv6": "0",
    f"ipv6/conf/{GATEWAY_DEVICE}/accept_ra": "0",
    f"ipv6/conf/{GATEWAY_DEVICE}/accept_redirects": "0",
    f"ipv4/conf/{GATEWAY_DEVICE}/accept_redirects": "0",
}
# The userspace datapath reads the gateway's link through one small queue. A larger burst for one guest
# would overflow it, and cost the others their packets.
_USERSPACE_SYSCTLS = {"ipv4/tcp_wmem": "4096 16384 32768"}
_POOLS = addresses.POOL_V4, addresses.POOL_V6, addresses.ALIASES_V4, addresses.ALIASES_V6
_SIOCETHTOOL, _ETHTOOL_STXCSUM = 0x8946, 0x17


class Gateway:
    """A namespace that is made anew gets a new name, so that HAProxy and the responder bind afresh."""

    def __init__(self, state_path: Path) -> None:
        self._prefix = f"doorstep-{hashlib.sha256(bytes(state_path)).hexdigest()[:6]}-"
        self.namespace = min(filter(_is_namespace, self._names()), default="")
        self.ipv6 = links.has_ipv6()
        self._configured = False
        self._routes: Mapping[str, int] | None = None
        self._mtu = USUAL_MTU

    def exists(self) -> bool:
        return _is_namespace(self.namespace) and links.exists(GATEWAY_PORT)

    def recheck(self) -> None:
        """Have the addresses and routes set again."""
        self._configured = False

    def ensure(self, datapath_type: str, mtu: int, release: links.Release) -> None:
        if mtu != self._mtu:
            self._mtu, self._configured = mtu, False
        if not _is_namespace(self.namespace):
            self.remove()
            self.namespace = self._prefix + secrets.token_hex(3)
            commands.run(["ip", "netns", "add", self.namespace])
        if not links.exists(GATEWAY_PORT):
            release([GATEWAY_PORT])
            self._configured, self._routes = False, None
            peer = f"{GATEWAY_DEVICE} address {addresses.GATEWAY_MAC} mtu {self._mtu} netns {self.namespace}"
            commands.ip([f"link add {GATEWAY_PORT} mtu {self._mtu} type veth peer name {peer}"])
        if not self._configured:
            self._configure(is_userspace=datapath_type != "system")
            self._configured = True

    def set_routes(self, mtus: Mapping[str, int]) -> None:
        """Give each slot its guest's MTU, so that nothing larger is sent to it."""
        if self._routes is None:
            self._routes = self._read_routes()
        lines = [
            self._route(prefix, mtu) if mtu else f"route delete {prefix}"
            for prefix, mtu in edits(self._routes, mtus).items()
            if self.ipv6 or addresses.is_ipv4(prefix)
        ]
        self._routes = None
        commands.ip(lines, self.namespace)
        self._routes = mtus

    def remove(self) -> None:
        links.delete([GATEWAY_PORT])
        for name in self._names():
            commands.run(["ip", "netns", "delete", name])

    def _names(self) -> list[str]:
        return [path.name for path in netns.DIRECTORY.glob(f"{self._prefix}*")]

    def _route(self, prefix: str, mtu: int) -> str:
        route = f"route replace {prefix} dev {GATEWAY_DEVICE}"
        if addresses.is_ipv4(prefix):
            return f"{route} via {addresses.NEXT_HOP_V4} onlink mtu {min(mtu, self._mtu)}"
        return f"{route} via {addresses.NEXT_HOP_V6} mtu {min(max(mtu, 1280), self._mtu)}"

    def _read_routes(self) -> dict[str, int]:
        lines = ["route show table all"]
        routes = {}
        for words in map(str.split, commands.run(["ip", "-batch", "-"], lines, self.namespace).splitlines()):
            if "mtu" in words and words[0] not in _POOLS:
                routes[words[0]] = int(words[words.index("mtu") + 1])
        return routes

    def _configure(self, is_userspace: bool) -> None:
        commands.ip(links.raise_lines(GATEWAY_PORT, self._mtu))
        links.deafen(GATEWAY_PORT)
        with netns.inside(self.namespace):
            for key, value in (_SYSCTLS | (_USERSPACE_SYSCTLS if is_userspace else {})).items():
                if (path := Path("/proc/sys/net", key)).exists():
                    path.write_text(value)
            if is_userspace:
                _stop_checksum_offload()
        # One permanent neighbour is the next hop of the whole pool, so no slot is ever asked for by ARP.
        neighbour = f"lladdr {addresses.POOL_MAC} dev {GATEWAY_DEVICE} nud permanent"
        lines = [
            *([f"link set {GATEWAY_DEVICE} addrgenmode none"] if self.ipv6 else []),
            f"link set {GATEWAY_DEVICE} mtu {self._mtu} up",
            f"address replace {addresses.METADATA_V4}/32 dev {GATEWAY_DEVICE}",
            *(
                f"route replace local {each} dev {GATEWAY_DEVICE}"
                for each in (*addresses.FORWARDED_V4, addresses.REFUSING_V4)
            ),
            f"neighbour replace {addresses.NEXT_HOP_V4} {neighbour}",
            self._route(addresses.POOL_V4, USUAL_MTU),
            self._route(addresses.ALIASES_V4, addresses.ALIAS_MTU),
        ]
        if self.ipv6:
            lines += [
                f"address replace {addresses.METADATA_V6}/64 dev {GATEWAY_DEVICE} nodad",
                f"route replace local {addresses.REFUSING_V6} dev {GATEWAY_DEVICE}",
                f"neighbour replace {addresses.NEXT_HOP_V6} {neighbour}",
                self._route(addresses.POOL_V6, USUAL_MTU),
                self._route(addresses.ALIASES_V6, addresses.ALIAS_MTU),
            ]
        commands.ip(lines, self.namespace)
        self._routes = None


def _is_namespace(name: str) -> bool:
    """A name can outlive its mount, as a plain empty file."""
    try:
        return bool(name) and os.stat(netns.DIRECTORY / name).st_dev == os.stat("/proc/self/ns/net").st_dev
    except OSError:
        return False


def _stop_checksum_offload() -> None:
    """The userspace datapath forwards frames without the checksums that a NIC would fill in."""
    request = array.array("I", [_ETHTOOL_STXCSUM, 0])
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP16x", GATEWAY_DEVICE.encode(), request.buffer_info()[0]))
