"""Start the responder, in the state folder. It opens what needs root, then gives root up for good."""

import asyncio
import codecs
import contextlib
import ctypes
import logging
import os
import resource
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from doorstep import __version__
from doorstep.common import syscalls
from doorstep.common.contracts import paths
from doorstep.common.contracts.table import Counters, ResponderSettings, Update
from doorstep.hypervisor import ownership
from doorstep.hypervisor.passwords import Passwords
from doorstep.hypervisor.state import StateDirectory
from doorstep.responder import icmp
from doorstep.responder.access_log import AccessLog
from doorstep.responder.allowances import LIMITED
from doorstep.responder.answers import LOG, complain
from doorstep.responder.gateway_sockets import GatewaySockets
from doorstep.responder.lease import Lease
from doorstep.responder.metadata import Metadata
from doorstep.responder.nova import NovaClient
from doorstep.responder.routes import Routes
from doorstep.responder.table import LiveTable
from doorstep.responder.turns import SWITCH_SECONDS
from doorstep.responder.udp.relay import Relay

_MOST_UPDATE_BYTES = 2**30
# HAProxy has already bounded the request.
_MOST_HEADER_BYTES = 65536
_SET_NO_NEW_PRIVILEGES = 38
_FINISH_SECONDS = 1.5
# From Python 3.13 a server looks up its socket's path, which here went through a descriptor that is now closed.
_KEEP_SOCKET: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}


@dataclass(frozen=True, slots=True)
class _Opened:
    control: socket.socket
    documents: socket.socket
    retry: socket.socket
    log: socket.socket
    resolver: socket.socket | None
    icmp: list[socket.socket]
    log_file: int | None
    instances_root: Path | None
    passwords: Passwords | None
    gateway: GatewaySockets


def _open_as_root(directory: StateDirectory, known: LiveTable) -> _Opened:
    settings, uid = known.settings, known.settings.uid
    gateway = GatewaySockets(settings.namespace)
    log_file = None
    if settings.access_log:
        try:
            log_file = ownership.open_log(Path(settings.access_log))
        except OSError as error:
            LOG.error("no access log: %s: %s", settings.access_log, error.strerror)
    return _Opened(
        documents=directory.listen(f"{paths.JAIL}/{paths.DOCUMENTS_SOCKET}", uid),
        retry=directory.listen(f"{paths.JAIL}/{paths.RETRY_SOCKET}", uid),
        log=directory.listen(f"{paths.JAIL}/{paths.LOG_SOCKET}", uid, socket.SOCK_DGRAM),
        resolver=directory.listen(f"{paths.JAIL}/{paths.RESOLVER_SOCKET}", uid) if settings.has_resolver else None,
        control=directory.listen(paths.RESPONDER_SOCKET),
        icmp=gateway.icmp(settings.ipv6),
        log_file=log_file,
        instances_root=_reachable(Path(settings.metadata_dir)) if settings.metadata_dir else None,
        passwords=_open_passwords(settings) if settings.metadata_dir else None,
        gateway=gateway,
    )


def _open_passwords(settings: ResponderSettings) -> Passwords | None:
    try:
        return Passwords.writable_by(Path(settings.passwords), settings.gid)
    except OSError as error:
        LOG.error("no password can be kept: %s: %s", settings.passwords, error.strerror)
        return None


def _needing_root(settings: ResponderSettings) -> tuple[object, ...]:
    """Applying a change to any of these takes root, so the responder exits and is started again."""
    return (
        settings.namespace,
        settings.uid,
        settings.gid,
        settings.metadata_dir,
        settings.access_log,
        settings.has_resolver,
        settings.inbound,
    )


def _reachable(folder: Path) -> Path:
    """The folder's own permissions should decide, not those of a private folder above it."""
    with contextlib.suppress(OSError):
        if not all(parent.stat().st_mode & 0o001 for parent in folder.resolve().parents):
            return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}")
    return folder


def _give_up_root(uid: int, gid: int) -> None:
    # Python loads a codec when it is first used, and only root may be able to read Python's files.
    for codec in ("idna", "utf-8-sig", "ascii", "latin-1"):
        codecs.lookup(codec)
    sys.meta_path.insert(0, _LateImports())
    os.chdir(paths.JAIL)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)


async def _serve(known: LiveTable, opened: _Opened) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    started_with = _needing_root(known.settings)
    nova, lease = NovaClient(known), Lease()
    routes = Routes(known, lease, Metadata(known, nova, opened.instances_root, opened.passwords))
    log = None if opened.log_file is None else AccessLog(known, opened.log, opened.log_file)
    # uvloop closes a Unix server that nothing refers to, at the next garbage collection.
    servers = []

    inbound_failure = ""
    if known.settings.inbound:
        from doorstep.responder.inbound.guests import Guests
        from doorstep.responder.inbound.server import Listener

        guests = Guests(known, lease, opened.gateway.stream)
        try:
            if log is None:
                raise OSError(0, "the access log cannot be opened")
            servers.append(
                await Listener(known, lease, guests, partial(log.write, is_guests=False)).start(known.settings.inbound)
            )
        except OSError as error:
            inbound_failure = f"no caller is let in: {error.strerror}"
            LOG.error("%s", inbound_failure)

    if opened.resolver:
        from doorstep.responder.resolver.names import Names
        from doorstep.responder.resolver.streams import Streams

        relay = Relay(known, lease, opened.gateway.datagram, log.write if log else None, (names := Names(known)).answer)
        serve = Streams(known, lease, relay, names).serve
        servers.append(await asyncio.start_unix_server(serve, sock=opened.resolver, backlog=4096, **_KEEP_SOCKET))
    else:
        relay = Relay(known, lease, opened.gateway.datagram, log.write if log else None)
    _give_up_root(known.settings.uid, known.settings.gid)
    syscalls.malloc_trim()

    async def take_updates(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                update = Update.decode(line)
                if update.lease is not None:
                    lease.renew(update.lease)
                    continue
                known.apply(update)
                if _needing_root(known.settings) != started_with:
                    LOG.info("exiting, to be started with new settings")
                    stopping.set()
                    return
                counts = (
                    relay.counters(),
                    LIMITED,
                    routes.refused,
                    routes.would_stop,
                    lease.waits,
                    relay.usage(),
                    inbound_failure,
                )
                writer.write(
                    msgspec.json.encode(Counters(__version__, len(routes.documents.long_polls), *counts)) + b"\n"
                )

    for listener, handler in ((opened.documents, routes.answer), (opened.retry, nova.hold)):
        limits: dict[str, Any] = {"max_line_size": _MOST_HEADER_BYTES, "max_field_size": _MOST_HEADER_BYTES}
        server = web.Server(handler, handler_cancellation=True, access_log=None, auto_decompress=False, **limits)
        servers.append(await loop.create_unix_server(server, sock=listener, backlog=4096, **_KEEP_SOCKET))
    servers.append(
        await asyncio.start_unix_server(take_updates, sock=opened.control, limit=_MOST_UPDATE_BYTES, **_KEEP_SOCKET)
    )
    if log:
        loop.add_reader(opened.log.fileno(), log.copy)
    errors = icmp.Errors(known)
    for raw in opened.icmp:
        loop.add_reader(raw.fileno(), errors.pass_on, raw)
    await stopping.wait()
    # HAProxy repeats the requests in flight, so only those that Nova should not get twice are waited for.
    deadline = loop.time() + _FINISH_SECONDS
    while routes.writes and loop.time() < deadline:
        await asyncio.sleep(0.01)
    os._exit(0)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s responder: %(message)s")
    # Its messages quote requests, which carry signatures.
    logging.getLogger("aiohttp").addHandler(_Unquoted())
    logging.getLogger("aiohttp").propagate = False
    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    directory = StateDirectory(Path.cwd().parent, Path.cwd().name)
    known = LiveTable.load((directory.read(paths.RESPONDER_TABLE) or b"").splitlines())
    if known is None:
        sys.exit(f"responder: the agent has not yet written {directory.path / paths.RESPONDER_TABLE}")
    try:
        opened = _open_as_root(directory, known)
    except OSError as error:
        sys.exit(f"responder: {error}")
    sys.setswitchinterval(SWITCH_SECONDS)
    uvloop.run(_serve(known, opened))


class _LateImports:
    """This logs each import after root has been given up, so that the tests show one even where it would work."""

    def find_spec(self, name: str, *_: object) -> None:
        complain(f"module {name} is imported without root, which fails where only root can read Python's files")


class _Unquoted(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            # Any guest can send a request that does not parse.
            return
        frames = traceback.extract_tb(error.__traceback__) if error else []
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        complain(f"a request failed: {type(error).__name__}{where}")


if __name__ == "__main__":
    main()
