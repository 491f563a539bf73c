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
_URL = f"http://{METADATA[4]}"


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
    return _parse(_ask({"action": "crawl", "datasource": datasource, "url": _URL}, guest.namespace))


def crawl_together(guests, most_seconds):
    """Start all at once. Return for each the seconds until it ended, and its Crawl, or None if it found nothing.

    One that is not done in `most_seconds` is stopped, and its seconds are infinite.
    """
    namespaces = [guest.namespace for guest in guests]
    request = {"action": "crawl_together", "datasource": "OpenStack", "url": _URL, "namespaces": namespaces}
    ends = _ask(request | {"most_seconds": most_seconds}, namespaces[0], timeout=most_seconds + 120)
    return [(seconds, found and _parse(found)) for seconds, found in ends]


def _parse(found):
    return Crawl(**found | {"user_data": base64.b64decode(found["user_data"])})


def convert(network_data, names_by_mac):
    """What cloud-init makes of a network_data.json: its own `config`, and `netplan` and `eni` as text."""
    return _ask({"action": "convert", "network_data": network_data, "names_by_mac": names_by_mac})


def _ask(request, namespace=None, **options):
    install.require()
    # As process 1 with product_name set, it takes the platform for OpenStack. With an empty /sys it
    # cannot see the lab machine's own platform, which may be another cloud.
    isolated = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    script = 'mount -t tmpfs tmpfs /sys && mkdir -p /sys/class/net && exec "$@"'
    command = *isolated, "sh", "-c", script, "sh", install.SYSTEM_PYTHON, "-P", _CLIENT
    return json.loads(run(*command, namespace=namespace, env=_ENV, input=json.dumps(request), **options).stdout)
