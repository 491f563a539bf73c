"""Note when interfaces come and go on a hypervisor, when guests' frames pass its switch, and when a port is free."""

import contextlib
import json
import socket
import subprocess
import threading
import time

from doorstep.common.model.addresses import METADATA_V4
from lab.system import inside

_ALL_PROTOCOLS = 3
_IPV4, _ICMP = b"\x08\x00", 1
# Ethernet, IPv4 and ICMP take this many bytes before the payload.
_HEADERS = 42


class InterfaceWatch:
    """A monitor of the local OVSDB. `left` and `plugged` hold moments, by port ID and server ID."""

    def __init__(self, host):
        self.left, self.plugged = {}, {}
        self._owners = {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(host.ovsdb.removeprefix("unix:"))
        tables = {"Interface": {"columns": ["external_ids", "ofport"]}}
        self._socket.sendall(json.dumps({"id": 0, "method": "monitor", "params": ["Open_vSwitch", 0, tables]}).encode())
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        decoder, text = json.JSONDecoder(), ""
        with self._socket:
            while data := self._socket.recv(2**16):
                now, text = time.monotonic(), text + data.decode()
                with contextlib.suppress(json.JSONDecodeError):
                    while text:
                        message, end = decoder.raw_decode(text)
                        text = text[end:].lstrip()
                        self._note(message["result"] if "result" in message else message["params"][1], now)

    def _note(self, tables, now):
        for row, change in tables.get("Interface", {}).items():
            if "new" not in change:
                self.left.setdefault(self._owners.pop(row), now)
                continue
            ids, ofport = dict(change["new"]["external_ids"][1]), change["new"]["ofport"]
            self._owners[row] = owner = ids.get("iface-id"), ids.get("vm-uuid")
            # No frame can enter by an interface until the switch has given it a number.
            if isinstance(ofport, int) and ofport > 0:
                self.plugged.setdefault(owner, now)


class PingWatch:
    """Sees pings to the metadata address leave br-int by a network's metadata port.

    Two guests may send from one address, so each gives its pings a payload size of its own.
    `first` and `last` hold moments, by MAC, IP address and size.
    """

    def __init__(self, host, metadata_port_id):
        self.first, self.last = {}, {}
        device = host.vsctl(
            "--bare", "--columns=name", "find", "Interface", f"external_ids:iface-id={metadata_port_id}"
        )
        with inside(host.namespace):
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            self._socket.bind((device, _ALL_PROTOCOLS))
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        target = socket.inet_aton(str(METADATA_V4))
        # The device goes when the lab closes.
        with self._socket, contextlib.suppress(OSError):
            while frame := self._socket.recv(2**11):
                if frame[12:14] == _IPV4 and frame[23] == _ICMP and frame[30:34] == target:
                    sender = frame[6:12].hex(":"), socket.inet_ntoa(frame[26:30]), len(frame) - _HEADERS
                    self.last[sender] = now = time.monotonic()
                    self.first.setdefault(sender, now)


class PortWatch:
    """Reads Neutron's database, since asking the API again and again would slow the calls that free a port."""

    def __init__(self, neutron):
        path = neutron.database.url.partition("unix_socket=")[2]
        command = "mariadb", "--no-defaults", f"--socket={path}", "--user=root", "--skip-column-names", "--unbuffered"
        self._client = subprocess.Popen(
            (*command, "neutron"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        neutron.lab.on_close(self._client.communicate)

    def is_free(self, port_id):
        self._client.stdin.write(f"SELECT COUNT(*) FROM ports WHERE id = '{port_id}' AND device_id = '';\n")
        return int(self._client.stdout.readline()) == 1
