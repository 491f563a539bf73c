"""Leave a state folder that another account controls, or that cannot be written.

HAProxy and the responder are started afresh in the new one. New connections wait meanwhile.
"""

import contextlib
import logging
import os
import shutil

from doorstep.common.contracts import paths
from doorstep.hypervisor import daemons
from doorstep.hypervisor.ownership import is_roots_folder
from doorstep.hypervisor.passwords import Passwords
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)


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


def relocate(directory: StateDirectory, worker_uid: int) -> None:
    """Take along only the stored files that are still root's, since another account may have written the rest."""
    old, new = directory.usual, directory.refuge
    if not directory.needs_refuge() or directory.path == directory.spare or not old.is_dir() or old.is_symlink():
        return
    if is_trusted := directory.stored == old:
        os.close(directory.acquire("agent"))
    elif (new / "agent.lock").exists():
        return
    LOG.info("moving to %s, since %s is not root's alone", new, old.parent)
    daemons.end_marked(directory)
    # The folder gets its name only once it is whole, so an agent that dies here loses nothing.
    arriving = StateDirectory(new.parent, f"{new.name}.arriving")
    for folder in (new.parent, arriving.usual):
        folder.mkdir(mode=0o700, exist_ok=True)
    for name in paths.STORED if is_trusted else ():
        with contextlib.suppress(OSError), open(os.open(old / name, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_uid == 0 and is_roots_folder(old):
                arriving.write(name, file.read(), durable=True)
    with contextlib.suppress(OSError), contextlib.closing(Passwords(old / paths.PASSWORDS)) as passwords:
        if is_trusted:
            passwords.copy_to(arriving.usual / paths.PASSWORDS, worker_uid)
    if new.exists():
        shutil.rmtree(arriving.usual)
    else:
        arriving.usual.rename(new)
    shutil.rmtree(old, ignore_errors=True)
