"""Ignition's fetch stage, which asks for its configuration and changes nothing."""

import json
import tempfile
from pathlib import Path

from lab.system import run

# `./run` unpacks the package here.
_UNPACKED = Path("/var/cache/doorstep-lab/unpacked/ignition")


def fetch(guest):
    """Return the configuration that Ignition would apply."""
    program = next(_UNPACKED.glob("usr/lib/dracut/modules.d/*ignition/ignition"), None)
    if program is None:
        raise RuntimeError(f"Ignition is not in {_UNPACKED}: start the tests through ./run")
    with tempfile.TemporaryDirectory() as scratch:
        files = (f"--{name}={scratch}/{name}" for name in ("config-cache", "state-file", "neednet"))
        options = "--platform=openstack", "--stage=fetch", "--log-to-stdout", f"--root={scratch}", *files
        # It races the metadata service against a config drive, which must not be the lab machine's own.
        script = '{ [ ! -d /dev/disk ] || mount -t tmpfs tmpfs /dev/disk; } && exec "$@"'
        run("unshare", "--mount", "sh", "-c", script, "sh", program, *options, namespace=guest.namespace, timeout=180)
        return json.loads(Path(scratch, "config-cache").read_text())
