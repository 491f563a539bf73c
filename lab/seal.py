"""Run a command sealed off from the machine: `python -m lab.seal COMMAND...`.

The command gets its own network (loopback only), process table, /run and TMPDIR. When the outer
process ends, however it ends, the kernel kills everything inside and the namespaces go with it.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

_MARKER = Path("/run/doorstep-lab-seal")
_NEW_MOUNTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x20000000, 0x40000000
_SET_PARENT_DEATH_SIGNAL = 1
_libc = ctypes.CDLL(None, use_errno=True)

# Scratch space that vanishes with the seal.
SCRATCH = Path("/run/lab")


def require() -> None:
    """Refuse to go on anywhere but in the seal's own network namespace."""
    here = os.readlink("/proc/thread-self/ns/net")
    if not _MARKER.exists() or _MARKER.read_text() != here:
        raise RuntimeError("the lab runs only inside its seal: start it through ./run")


def pytest_command(*arguments: str, python: str = sys.executable) -> tuple[str, ...]:
    """Several of these may run at once, so none writes pytest's cache."""
    return python, "-m", "lab.seal", python, "-m", "pytest", "-p", "no:cacheprovider", *arguments


def _unshare(flags: int) -> None:
    if _libc.unshare(flags):
        sys.exit(f"the lab needs root to make namespaces: {os.strerror(ctypes.get_errno())}")


def _furnish() -> None:
    _unshare(_NEW_MOUNTS | _NEW_IPC | _NEW_NETWORK)
    for command in (
        "mount --make-rprivate /",
        "mount -t proc proc /proc",
        "mount -t tmpfs -o mode=755 tmpfs /run",
        "mount -t sysfs sysfs /sys",
        "ip link set lo up",
    ):
        subprocess.run(command.split(), check=True)
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        sys.exit("the seal has a network device that leads out of it")
    (SCRATCH / "tmp").mkdir(parents=True)
    (SCRATCH / "tmp").chmod(0o1777)
    # The responder, which is not root, reads what the lab writes.
    os.umask(0o022)
    os.environ["TMPDIR"] = str(SCRATCH / "tmp")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    _MARKER.write_text(os.readlink("/proc/self/ns/net"))


def _be_init(command: list[str], parent_alive: int) -> int:
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    with contextlib.suppress(BlockingIOError):
        if os.read(parent_alive, 1) == b"":
            return 1
    _furnish()
    child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGINT, signal.SIGPIPE])
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def main(command: list[str]) -> int:
    # Ctrl-C reaches the command through the terminal; its exit then ends the seal.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _unshare(_NEW_PIDS)
    parent_alive, held_by_parent = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    init = os.fork()
    if init == 0:
        os.close(held_by_parent)
        return _be_init(command, parent_alive)
    return os.waitstatus_to_exitcode(os.waitpid(init, 0)[1])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
