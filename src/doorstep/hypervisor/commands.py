"""Run the host's programs. Arguments are lists, never a shell line."""

import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from doorstep.common.errors import HostError
from doorstep.hypervisor import netns

LOG = logging.getLogger(__name__)
PACKAGES = {"haproxy": "haproxy", "ip": "iproute2", "ss": "iproute2", "ovs-ofctl": "openvswitch-common"}


@cache
def find(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise HostError(f"{program} is not on PATH; install {PACKAGES.get(program, program)}")
    return os.path.abspath(path)


def run(
    command: Sequence[str],
    lines: Iterable[str] = (),
    namespace: str | None = None,
    directory: Path | None = None,
    accept: Sequence[int] = (0,),
    keep_open: Sequence[int] = (),
) -> str:
    LOG.debug("running %s", " ".join(command))
    try:
        with netns.inside(namespace) if namespace else contextlib.nullcontext():
            done = subprocess.run(
                [find(command[0]), *command[1:]],
                input="".join(f"{line}\n" for line in lines),
                capture_output=True,
                text=True,
                errors="replace",
                cwd=directory,
                pass_fds=keep_open,
                timeout=30,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"{command[0]}: {error}") from None
    if done.returncode not in accept:
        raise HostError(f"{command[0]} failed: {' '.join(done.stderr.split())[:600]}")
    return done.stdout


def ip(lines: Sequence[str], namespace: str | None = None) -> None:
    if lines:
        run(["ip", "-force", "-batch", "-"], lines, namespace)
