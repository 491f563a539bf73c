"""Judge a host's claim by a file, where there is no OpenStack."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from doorstep.common.config import files
from doorstep.common.errors import InputError
from doorstep.common.model import text, toml
from doorstep.common.model.channel_parser import parse_host
from doorstep.issuer.settings import host_name, may_be_one_host
from doorstep.issuer.verdicts import Claim, not_on_host

MAX_BYTES = 4 * 2**20
Table = TypeVar("Table")


class _Place(msgspec.Struct, forbid_unknown_fields=True):
    host: str
    project_id: str


class _File(msgspec.Struct, forbid_unknown_fields=True):
    instances: dict[str, object]


class Placement:
    """The file has no ports or networks, so for those a token carries the host's word."""

    def __init__(self, path: Path) -> None:
        data = files.read(path, MAX_BYTES)
        try:
            if len(data) > MAX_BYTES:
                raise InputError("the file is larger than 4 MiB")
            self._instances = _instances(_convert(toml.parse(data), _File, "the file").instances)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _near(self, claim: Claim) -> str:
        """Return a host of the file that may be the claim's, under another form of its name."""
        others = {host for host, _ in self._instances.values()} - claim.hosts
        return min((each for each in others if any(may_be_one_host(each, own) for own in claim.hosts)), default="")

    def __call__(self, claim: Claim) -> str | None:
        host, project_id = self._instances.get(claim.instance_id, (None, None))
        if host not in claim.hosts:
            elsewhere = "the placement file does not put the instance on this host"
            return not_on_host(claim, "the placement file", host or self._near(claim), elsewhere)
        return None if project_id == claim.project_id else "the placement file has another project for the instance"


def _instances(tables: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    instances = {}
    for name, table in tables.items():
        if (instance_id := text.identifier(name.strip(), "instance ID")) in instances:
            raise InputError(f"instance {instance_id} is given twice")
        place = _convert(table, _Place, f"instance {instance_id}")
        instances[instance_id] = (
            parse_host(host_name(place.host)),
            text.identifier(place.project_id.strip(), "project_id"),
        )
    return instances


def _convert(table: object, kind: type[Table], what: str) -> Table:
    """Keys may be in any letter case."""
    folded = (
        {key.strip().lower().replace("-", "_"): each for key, each in table.items()}
        if isinstance(table, dict)
        else table
    )
    if isinstance(table, dict) and isinstance(folded, dict) and len(folded) < len(table):
        raise InputError(f"{what} has a key twice")
    try:
        return msgspec.convert(folded, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{what}: {str(error)[:120]!r}") from None
