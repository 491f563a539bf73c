"""Real clients, run in a guest. Each call of `works` is one use, on the connection that the client has kept, if any."""

import contextlib
import re
import socket
import ssl
import subprocess
import sys

from lab.guest import METADATA
from lab.system import inside

# Each of these programs makes one attempt for each line that it reads, and prints whether it worked.
_LOOP = """
for _ in sys.stdin:
    try:
        print(bool(attempt()), flush=True)
    except Exception:
        print(False, flush=True)
"""
GRPC = """
import grpc, sys
target, ca = f"{sys.argv[1]}:{sys.argv[2]}", sys.argv[3]
options = [("grpc.ssl_target_name_override", "rpc.example"), ("grpc.max_reconnect_backoff_ms", 1000)]
trust = ca and grpc.ssl_channel_credentials(open(ca, "rb").read())
channel = grpc.secure_channel(target, trust, options) if ca else grpc.insecure_channel(target, options)
say = channel.unary_unary("/lab.Echo/Say")
attempt = lambda: len(say(bytes(200_000), timeout=10)) == 200_000
"""
# This one never reconnects, so it shows whether a connection lasts.
AMQP = """
import pika, sys
queue = pika.BlockingConnection(pika.ConnectionParameters(sys.argv[1], int(sys.argv[2]), heartbeat=0)).channel()
name = queue.queue_declare("", exclusive=True).method.queue
queue.confirm_delivery()
attempt = lambda: queue.basic_publish("", name, b"word") or queue.basic_get(name, auto_ack=True)[2] == b"word"
"""


class Program:
    def __init__(self, guest, source, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with inside(guest.namespace):
            self._process = subprocess.Popen(
                [sys.executable, "-c", source + _LOOP, *map(str, arguments)], bufsize=0, **pipes
            )
        guest.host.lab.on_close(lambda: (self._process.kill(), self._process.communicate()))

    def works(self):
        self._process.stdin.write(b"\n")
        return self._process.stdout.readline() == b"True\n"


class Command:
    def __init__(self, guest, expected, *words):
        self._guest, self._expected, self._words = guest, expected, words

    def works(self):
        done = self._guest.run(*self._words, check=False)
        return self._expected in done.stdout + done.stderr


class KeptHttp:
    """It asks for /which on one connection for as long as that lasts, and then fails once."""

    def __init__(self, guest, address, port, name, ca=None):
        self._guest, self._place, self._name, self._ca, self._connection = guest, (address, port), name, ca, None
        guest.host.lab.on_close(self._close)

    def works(self):
        with contextlib.suppress(OSError):
            if self._connection is None:
                with inside(self._guest.namespace):
                    self._connection = socket.create_connection(self._place, 10)
                if self._ca:
                    context = ssl.create_default_context(cafile=self._ca)
                    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                    self._connection = context.wrap_socket(self._connection, server_hostname=self._name)
            host = self._name if self._ca else self._place[0]
            self._connection.sendall(f"GET /which HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            answer = self._connection.recv(4096)
            if (answer + (self._connection.recv(4096) if answer.endswith(b"\r\n\r\n") else b"")).endswith(
                self._name.encode()
            ):
                return True
        return self._close()

    def _close(self):
        if self._connection:
            self._connection.close()
        self._connection = None
        return False


class LogForwarder:
    """This is rsyslogd, with a queue and endless retries."""

    def __init__(self, guest, address, port):
        lab, self.sent = guest.host.lab, 0
        self._path = (folder := lab.folder(lab.unique("forwarder"))) / "log"
        patient = 'queue.type="linkedList" action.resumeRetryCount="-1"'
        patient += ' action.resumeInterval="1" action.resumeIntervalMax="1"'
        lines = 'module(load="imuxsock" SysSock.Use="off")', f'input(type="imuxsock" Socket="{self._path}")'
        (folder / "conf").write_text(
            "\n".join([*lines, f'action(type="omfwd" protocol="tcp" target="{address}" port="{port}" {patient})\n'])
        )
        daemon = lab.daemon(folder.name, "rsyslogd", "-n", "-iNONE", "-f", folder / "conf", namespace=guest.namespace)
        daemon.wait_until(self._path.exists, "rsyslogd")

    def send(self):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
            self.sent += 1
            log.sendto(b"<14>app: line-%d" % self.sent, str(self._path))

    def missing(self, *servers):
        kept = "".join(path.read_text() for each in servers for path in each.folder.glob("lines"))
        return set(range(1, self.sent + 1)) - set(map(int, re.findall(r"line-(\d+)", kept)))


def apt_words(folder, source, *options):
    """Return a command that fetches lab-hello afresh from this source, and touches nothing of the machine's."""
    (folder / "sources.list").write_text(f"deb [trusted=yes] {source} ./\n")
    (folder / "apt.conf").write_text(f'Dir "{folder}"; Dir::Etc "{folder}"; Dir::State::status "/dev/null";')
    apt = f"APT_CONFIG={folder}/apt.conf apt-get -o Acquire::Retries=0 -o APT::Sandbox::User=root {' '.join(options)}"
    fresh = f"cd {folder} && rm -rf var *.deb && mkdir -p var/lib/apt/lists/partial var/cache/apt/archives/partial"
    return "sh", "-c", f"{fresh} && {apt} update && {apt} download lab-hello && dpkg-deb --field *.deb Description"


def with_resolver(guest, *words, **options):
    """Run a command whose only resolver is Doorstep's, as DHCP would have it."""
    (file := guest.host.lab.directory / "resolv.conf").write_text(f"nameserver {METADATA[4]}\n")
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    # The machine's own proxies and indexes are not the guest's.
    plain = "env", "-i", "PATH=/usr/sbin:/usr/bin", f"HOME={file.parent}"
    return guest.run("unshare", "--mount", "sh", "-c", script, file, *plain, *words, **options)
