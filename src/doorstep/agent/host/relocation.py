"""Move out of a state folder that another account controls, or that cannot be written, while guests are served.

HAProxy and the responder know the folder only as their working directory, so a rename leaves them
serving. Between file systems they are started afresh, and new connections wait meanwhile.
"""

import contextlib
import logging
import os
import shutil
import stat
import time
from pathlib import Path

from doorstep.agent.host import connections
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.devices import BRIDGE
from doorstep.common.errors import HostError
from doorstep.common.system import daemons
from doorstep.common.system.gateway import Gateway
from doorstep.common.system.openflow import BridgeFlows
from doorstep.common.system.ownership import is_roots_folder
from doorstep.common.system.passwords import Passwords
from doorstep.common.system.state import StateDirectory, peer_credentials

LOG = logging.getLogger(__name__)
_DRAIN_SECONDS = 5
_JAIL_SOCKETS = [f"{paths.JAIL}/{name}" for name in paths.BOUND_BY_HAPROXY]
# The agent cannot work these out again.
_KEPT = (paths.LAST_GOOD_CHANNELS, paths.RESOLVED_NAMES, paths.NOVA_PINS, paths.EARLIER_LIVENESS, paths.GUARDS_MEMORY)


def needs_spare(directory: StateDirectory) -> bool:
    """HAProxy and the responder serve on in a folder that cannot be written, but cannot be started there."""
    if not directory.failure or directory.path == directory.spare:
        return False
    return not all(directory.is_running(each.name) for each in (daemons.HAPROXY, daemons.RESPONDER))


def use_spare(directory: StateDirectory) -> None:
    """Where the state folder cannot be written, run from the spare one until the host reboots."""
    directory.try_writing()
    if not directory.failure or directory.is_running("agent"):
        return
    directory.spare.parent.mkdir(mode=0o700, exist_ok=True)
    directory.spare.mkdir(mode=0o700, exist_ok=True)
    (directory.spare / paths.AGENT_SOCKET).touch()
    if needs_spare(directory):
        LOG.warning("%s; running from %s", directory.failure, directory.spare)
        (directory.spare / paths.JAIL).mkdir()
        daemons.end_marked(directory)


def relocate(directory: StateDirectory, settings: Settings, worker_uid: int) -> None:
    old, new = directory.usual, directory.refuge
    if not directory.needs_refuge() or (new / "agent.lock").exists() or directory.path == directory.spare:
        return
    if directory.stored == old:
        os.close(directory.acquire("agent"))
    new.parent.mkdir(mode=0o700, exist_ok=True)
    # The folder gets its name only once it can be trusted, so an agent that dies here leaves nothing doubtful.
    arriving = StateDirectory(new.parent, f"{new.name}.arriving")
    with contextlib.suppress(OSError):
        if not new.exists():
            old.rename(arriving.usual)
            LOG.info("moving %s to %s, since %s is not root's alone", old, new, old.parent)
            if _is_intact(arriving.usual):
                arriving.usual.rename(new)
    if os.path.lexists(arriving.usual):
        _take_back(arriving, worker_uid)
        arriving.usual.rename(new)
    elif old.is_dir() and not old.is_symlink():
        LOG.info("starting afresh in %s, since %s is not root's alone", new, old.parent)
        _leave_behind(directory, settings, worker_uid)


def _is_intact(folder: Path) -> bool:
    """Say whether all is still root's. A `chown -R` of state_path gives it away."""
    return is_roots_folder(folder) and all(each.lstat().st_uid == 0 for each in folder.iterdir())


def _take_back(directory: StateDirectory, worker_uid: int) -> None:
    """Keep only what the running HAProxy needs. Root would run a configuration that was tampered with."""
    top = directory.usual
    for folder in (top, top / paths.JAIL):
        if folder.is_symlink() or not folder.is_dir():
            folder.unlink(missing_ok=True)
            folder.mkdir()
        os.chown(folder, 0, 0)
        folder.chmod(0o700 if folder == top else 0o711)
    owners = {paths.EARLIER_LIVENESS: 0}
    sockets = [name for name in (paths.HAPROXY_SOCKET, *_JAIL_SOCKETS) if os.path.lexists(top / name)]
    if paths.HAPROXY_SOCKET in sockets and all(_answers_as_root(directory, name) for name in sockets):
        owners |= {"haproxy.lock": 0, paths.HAPROXY_SOCKET: 0, **dict.fromkeys(_JAIL_SOCKETS, worker_uid)}
    for path in {*top.iterdir(), *(top / paths.JAIL).iterdir()} - {top / paths.JAIL}:
        found, owner = path.lstat(), owners.get(str(path.relative_to(top)))
        if stat.S_ISDIR(found.st_mode):
            shutil.rmtree(path)
        elif owner is None or path.is_symlink() or stat.S_ISFIFO(found.st_mode) or found.st_nlink > 1:
            path.unlink()
        else:
            os.chown(path, owner, 0)
            path.chmod(0o600)


def _answers_as_root(directory: StateDirectory, name: str) -> bool:
    with contextlib.suppress(OSError), directory.connect(name, 1.0) as connection:
        return not (directory.usual / name).is_symlink() and peer_credentials(connection)[1] == 0
    return False


def _leave_behind(directory: StateDirectory, settings: Settings, worker_uid: int) -> None:
    """Let the requests in flight finish, then end the daemons and take along the files that are root's."""
    old, new = directory.usual, directory.refuge
    with contextlib.suppress(HostError):
        # The first plan's flows replace these. Guests repeat a SYN that gets no answer.
        pause = f"add table=0,priority=65000,hard_timeout={2 * _DRAIN_SECONDS},tcp_flags=+syn-ack"
        BridgeFlows(settings.ovs_rundir, BRIDGE).bundle([f"{pause},{tcp},actions=drop" for tcp in ("tcp", "tcp6")])
        namespace, deadline = Gateway(settings.state_path).namespace, time.monotonic() + _DRAIN_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if not any(each.is_open and each.port == 80 for each in connections.list_connections(namespace)):
                break
    for program in (daemons.HAPROXY, daemons.RESPONDER):
        daemons.Mark(program.name, directory).end_processes()
    new.mkdir(mode=0o700, exist_ok=True)
    for name in _KEPT:
        with contextlib.suppress(OSError), open(os.open(old / name, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_uid == 0 and is_roots_folder(old):
                directory.write(name, file.read(), durable=True)
    with contextlib.suppress(OSError), contextlib.closing(Passwords(old / paths.PASSWORDS)) as passwords:
        if is_roots_folder(old):
            passwords.copy_to(new / paths.PASSWORDS, worker_uid)
    shutil.rmtree(old, ignore_errors=True)
