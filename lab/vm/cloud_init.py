"""cloud-init's own code as a client, in a lab guest's namespace. No VM is needed."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from lab.guest import METADATA
from lab.system import run
from lab.vm import install

_CLIENT = Path(__file__).with_name("cloud_init_client.py")
_ENV = {"PYTHONPATH": str(install.TREE / "usr/lib/python3/dist-packages"), "product_name": "OpenStack Nova"}


@dataclass(frozen=True)
class Crawl:
    instance_id: str
    hostname: str
    public_keys: list
    user_data: bytes
    metadata: dict
    # The next two are None from the Ec2 datasource.
    ec2_metadata: dict | None
    network_data: dict | None
    # From the datasource's first request to its last; Python's start is left out.
    seconds: float
    warnings: list


def crawl(guest, datasource="OpenStack"):
    """Run the "OpenStack" or "Ec2" datasource once, as a boot does. Raises if it finds nothing."""
    url = f"http://{METADATA[4]}"
    found = _ask({"action": "crawl", "datasource": datasource, "url": url}, guest.namespace)
    return Crawl(**found | {"user_data": base64.b64decode(found["user_data"])})


def convert(network_data, names_by_mac):
    """What cloud-init makes of a network_data.json: its own `config`, and `netplan` and `eni` as text."""
    return _ask({"action": "convert", "network_data": network_data, "names_by_mac": names_by_mac})


def _ask(request, namespace=None):
    install.require()
    # As process 1 with product_name set, it takes the platform for OpenStack. With an empty /sys it
    # cannot see the lab machine's own platform, which may be another cloud.
    isolated = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    script = 'mount -t tmpfs tmpfs /sys && mkdir -p /sys/class/net && exec "$@"'
    command = *isolated, "sh", "-c", script, "sh", install.SYSTEM_PYTHON, "-P", _CLIENT
    return json.loads(run(*command, namespace=namespace, env=_ENV, input=json.dumps(request)).stdout)
