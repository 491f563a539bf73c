"""Small TCP and UDP servers to put behind channels."""

import collections
import contextlib
import socket
import threading


class Echo:
    """Sends back what it gets, over TCP and UDP on one port. TCP connections begin with `name`."""

    def __init__(self, lab, name=b""):
        self.address, self.port, self.name = lab.address, lab.free_port(), name
        self.peers = set()
        # These are the last pieces that it got.
        self.heard = collections.deque(maxlen=64)
        self._sockets = []
        self.start()
        lab.on_close(self.stop)

    def __str__(self):
        return f"{self.address}:{self.port}"

    def start(self):
        stream = socket.create_server((self.address, self.port), backlog=1024)
        datagram = socket.socket(type=socket.SOCK_DGRAM)
        datagram.bind((self.address, self.port))
        self._sockets = [stream, datagram]
        self._threads = [_spawn(self._accept, stream), _spawn(self._reflect, datagram)]

    def stop(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()

    def _accept(self, listener):
        while True:
            connection, _ = listener.accept()
            self._sockets.append(connection)
            _spawn(self._copy, connection)

    def _copy(self, connection):
        with connection:
            connection.sendall(self.name)
            while data := connection.recv(65536):
                self.heard.append(data)
                connection.sendall(data)

    def _reflect(self, datagram):
        while (received := datagram.recvfrom(65535))[1]:
            self.peers.add(received[1])
            self.heard.append(received[0])
            datagram.sendto(self.name + received[0], received[1])


def _spawn(work, *arguments):
    def until_closed():
        with contextlib.suppress(OSError):
            work(*arguments)

    thread = threading.Thread(target=until_closed, daemon=True)
    thread.start()
    return thread
