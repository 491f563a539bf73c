"""cloudbase-init's own code as a client. What needs Windows is left out."""

import json
from pathlib import Path

from lab.guest import METADATA
from lab.openstack.venvs import CLOUDBASE_INIT
from lab.system import run

_CLIENT = Path(__file__).with_name("cloudbase_init_client.py")


def boot(guest, password):
    """Read what a first boot does, and post this password unless one is set. Return what was found."""
    request = json.dumps({"url": f"http://{METADATA[4]}/", "password": password})
    command = CLOUDBASE_INIT.program("python"), "-I", _CLIENT
    return json.loads(run(*command, namespace=guest.namespace, env=CLOUDBASE_INIT.env, input=request).stdout)
