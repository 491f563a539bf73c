"""Judge a host's claim by a file, where there is no OpenStack."""

from collections.abc import Mapping
from pathlib import Path

from doorstep.common.config import files
from doorstep.common.errors import InputError
from doorstep.common.model import text, toml
from doorstep.common.model.channels import parse_host
from doorstep.issuer.settings import host_name
from doorstep.issuer.verdicts import Claim

MAX_BYTES = 4 * 2**20
_KEYS = ("host", "project_id")


class Placement:
    """The file has no ports or networks, so for those a token carries the host's word."""

    def __init__(self, path: Path) -> None:
        data = files.read(path, MAX_BYTES)
        try:
            if len(data) > MAX_BYTES:
                raise InputError("the file is larger than 4 MiB")
            self._instances = _instances(_keyed(toml.parse(data), "the file", ("instances",))["instances"])
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def __call__(self, claim: Claim) -> str | None:
        host, project_id = self._instances.get(claim.instance_id, (None, None))
        if host not in claim.hosts:
            return "the placement file does not put the instance on this host"
        return None if project_id == claim.project_id else "the placement file has another project for the instance"


def _instances(tables: object) -> dict[str, tuple[str, str]]:
    if not isinstance(tables, dict):
        raise InputError("instances must be a table")
    instances = {}
    for name, table in tables.items():
        instance_id = text.identifier(name.strip(), "instance ID")
        values = _keyed(table, f"instance {instance_id}", _KEYS)
        if instance_id in instances:
            raise InputError(f"instance {instance_id} is given twice")
        host, project_id = values["host"], values["project_id"]
        if not (isinstance(host, str) and isinstance(project_id, str)):
            raise InputError(f"instance {instance_id}: host and project_id must each be a string")
        instances[instance_id] = parse_host(host_name(host)), text.identifier(project_id.strip(), "project_id")
    return instances


def _keyed(table: object, what: str, keys: tuple[str, ...]) -> Mapping[str, object]:
    """Return a table that has exactly these keys, in any letter case."""
    if not isinstance(table, dict):
        raise InputError(f"{what} must be a table")
    values = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if unknown := sorted(values.keys() - keys):
        raise InputError(f"{what} has the unknown key {text.shown(unknown[0])}{text.suggestion(unknown[0], keys)}")
    if len(table) != len(keys) or len(values) != len(keys):
        raise InputError(f"{what} must have {' and '.join(keys)}, once")
    return values
