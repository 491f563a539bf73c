"""Stand in for Nova: serve the folders under `metadata_dir` in the OpenStack and EC2 layouts."""

import base64
import codecs
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.responder import instance_folder
from doorstep.responder.instance_folder import Instance

Answer = tuple[int, str, bytes]

OPENSTACK_VERSIONS = (
    *("2012-08-10", "2013-04-04", "2013-10-17", "2015-10-15", "2016-06-30", "2016-10-06"),
    *("2017-02-22", "2018-08-27", "2020-10-14", "2025-04-04", "latest"),
)
EC2_VERSIONS = (
    *("1.0", "2007-01-19", "2007-03-01", "2007-08-29", "2007-10-10", "2007-12-15"),
    *("2008-02-01", "2008-09-01", "2009-04-04", "latest"),
)

_TEXT, _JSON = "text/plain", "application/json"
_NOT_FOUND = (404, _TEXT, b"Not found\n")


def answer(root: Path, *, instance_id: str, project_id: str, guest_address: str, path: str) -> Answer:
    """Return status, content type and body. Raise InputError while the instance's folder is missing or wrong."""
    instance = instance_folder.load(instance_folder.find(root, instance_id))
    if instance.project_id is not None and instance.project_id.lower() != project_id.lower():
        return _NOT_FOUND
    steps = [step for step in path.split("/") if step]
    if steps[:1] == ["openstack"]:
        return _openstack(instance, project_id, steps[1:])
    return _ec2(instance, guest_address, steps[1:] if steps[:1] == ["ec2"] else steps)


def check(root: Path) -> list[str]:
    """Return one line for each thing that would keep a guest from its data."""
    try:
        names = instance_folder.file_names(root)
    except InputError as error:
        return [str(error)]
    problems = []
    for folder in (root / name for name in names if name != "lost+found"):
        try:
            if os.path.isdir(folder):
                problems += _check_folder(folder)
            elif instance_folder.standard_name(folder.name) in instance_folder.MAX_KIB:
                problems.append(f"{folder}: belongs in a folder named after the instance's ID")
        except InputError as error:
            problems.append(str(error))
    return problems


def _check_folder(folder: Path) -> list[str]:
    instance_id = text.identifier(folder.name, f"{folder.parent}: folder name")
    if instance_folder.find(folder.parent, instance_id) != folder:
        return [f"{folder}: is not served, because the folder {instance_id} is"]
    problems = []
    for name in instance_folder.file_names(folder):
        standard = instance_folder.standard_name(name)
        is_backup = name.endswith(("~", ".bak", ".orig"))
        hint = text.suggestion(standard, instance_folder.MAX_KIB)
        if hint and standard not in instance_folder.MAX_KIB and not is_backup:
            problems.append(f"{folder}: {text.shown(name)} is not served{hint}")
    try:
        user_data = instance_folder.load(folder).user_data or b""
    except InputError as error:
        return [*problems, str(error)]
    if user_data.startswith((codecs.BOM_UTF8 + b"#", codecs.BOM_UTF16_LE + b"#", codecs.BOM_UTF16_BE + b"\0#")):
        problems.append(
            f"{folder}: user_data starts with a byte order mark, so cloud-init will ignore it; "
            "save it as UTF-8 without one"
        )
    return problems


def _listing(names: Sequence[str]) -> Answer:
    return 200, _TEXT, "\n".join(names).encode()


def _openstack(instance: Instance, project_id: str, steps: Sequence[str]) -> Answer:
    if not steps:
        return _listing(OPENSTACK_VERSIONS)
    if steps[0] not in OPENSTACK_VERSIONS or len(steps) > 2:
        return _NOT_FOUND
    files = {
        "meta_data.json": (_JSON, _meta_data(instance, project_id)),
        "password": (_TEXT, b""),
        "vendor_data.json": (_JSON, instance.vendor_data),
        "vendor_data2.json": (_JSON, b"{}"),
        "network_data.json": (_JSON, instance.network_data),
    }
    if instance.user_data is not None:
        files["user_data"] = (_TEXT, instance.user_data)
    if len(steps) == 1:
        return _listing(list(files))
    return (200, *files[steps[1]]) if steps[1] in files else _NOT_FOUND


def _meta_data(instance: Instance, project_id: str) -> bytes:
    document = {
        "uuid": instance.instance_id,
        "name": instance.name,
        "hostname": instance.hostname,
        "project_id": project_id,
        "availability_zone": instance.availability_zone,
        "launch_index": 0,
        "meta": instance.meta,
        "public_keys": instance.public_keys,
        "keys": [{"name": name, "type": "ssh", "data": key} for name, key in instance.public_keys.items()],
        "devices": [],
        "random_seed": base64.b64encode(os.urandom(512)).decode(),
    }
    return json.dumps(document).encode()


def _ec2(instance: Instance, guest_address: str, steps: Sequence[str]) -> Answer:
    if not steps:
        return _listing(EC2_VERSIONS)
    if steps[0] not in EC2_VERSIONS:
        return _NOT_FOUND
    tree: dict[str, object] = {"meta-data": _ec2_meta_data(instance, guest_address)}
    if instance.user_data is not None:
        tree["user-data"] = instance.user_data
    node: object = tree
    for step in steps[1:]:
        if not isinstance(node, dict) or step not in node:
            return _NOT_FOUND
        node = node[step]
    if not isinstance(node, dict):
        return 200, _TEXT, node if isinstance(node, bytes) else str(node).encode()
    if steps[-1] == "public-keys":
        return _listing([f"{number}={name}" for number, name in enumerate(instance.public_keys)])
    return _listing([name + "/" * isinstance(node[name], dict) for name in sorted(node)])


def _ec2_meta_data(instance: Instance, guest_address: str) -> dict[str, object]:
    # CirrOS takes an answer for metadata only if the ID starts with "i-".
    digest = hashlib.sha256(instance.instance_id.encode()).hexdigest()
    tree: dict[str, object] = {
        "ami-launch-index": 0,
        "block-device-mapping": {},
        "instance-id": f"i-{digest[:17]}",
        "instance-type": "local",
        "hostname": instance.hostname,
        "local-hostname": instance.hostname,
        "public-hostname": instance.hostname,
        "local-ipv4": "" if ":" in guest_address else guest_address,
        "public-ipv4": "",
        "placement": {"availability-zone": instance.availability_zone or ""},
    }
    if instance.public_keys:
        keys = enumerate(instance.public_keys.values())
        tree["public-keys"] = {str(number): {"openssh-key": key} for number, key in keys}
    return tree
