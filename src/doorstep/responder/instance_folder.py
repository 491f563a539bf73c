"""Read one instance's folder under `metadata_dir`.

A folder is usable whole or not at all. Guests skip an optional document that fails, and would
boot half configured. Messages name files and keys, and never quote user data or values.
"""

import json
import os
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from doorstep.common.errors import InputError
from doorstep.common.model import text, toml

SETTINGS = "instance.toml"
USER_DATA = "user_data"
VENDOR_DATA = "vendor_data.json"
NETWORK_DATA = "network_data.json"
MAX_KIB = {SETTINGS: 64, USER_DATA: 1024, VENDOR_DATA: 256, NETWORK_DATA: 256}

_KEYS = ("hostname", "name", "public_keys", "meta", "availability_zone", "project_id")
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = re.compile(rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*")
_LINE = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,255}")
_KEY_NAME = re.compile(r"[A-Za-z0-9@._ -]{1,255}")


@dataclass(frozen=True, slots=True)
class Instance:
    instance_id: str
    name: str
    hostname: str
    availability_zone: str | None
    project_id: str | None
    public_keys: Mapping[str, str]
    meta: Mapping[str, str]
    user_data: bytes | None
    vendor_data: bytes
    network_data: bytes


def find(root: Path, instance_id: str) -> Path:
    text.token(instance_id, "instance ID")
    # Some tools print UUIDs in capitals.
    for name in (instance_id, instance_id.upper()) if text.is_uuid(instance_id) else (instance_id,):
        try:
            os.stat(root / name)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"{root / name}: {error.strerror}") from None
        return root / name
    raise InputError(f"{root / instance_id}: no such folder; make one that holds an {SETTINGS}")


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None


def standard_name(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def load(folder: Path) -> Instance:
    paths = _known_files(folder)
    if SETTINGS not in paths:
        raise InputError(f"{folder / SETTINGS}: no such file; it may be empty, but must exist")
    user_data = _read(paths[USER_DATA]) if USER_DATA in paths else None
    vendor_data, network_data = _read_json(paths.get(VENDOR_DATA)), _read_json(paths.get(NETWORK_DATA))
    instance_id = text.identifier(folder.name, "folder name")
    content = _read(paths[SETTINGS])
    try:
        settings = _parse_settings(content)
        name = _line(settings, "name")
        hostname = _hostname(_line(settings, "hostname"), name or instance_id)
        project_id = _line(settings, "project_id")
        return Instance(
            instance_id=instance_id,
            name=name or hostname,
            hostname=hostname,
            availability_zone=_line(settings, "availability_zone"),
            project_id=None if project_id is None else text.token(project_id, "project_id"),
            public_keys=_public_keys(settings.get("public_keys", [])),
            meta=_meta(settings.get("meta", {})),
            user_data=user_data,
            vendor_data=vendor_data,
            network_data=network_data,
        )
    except InputError as error:
        raise InputError(f"{paths[SETTINGS]}: {error}") from None


def _known_files(folder: Path) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for name in file_names(folder):
        standard = standard_name(name)
        if standard in paths:
            raise InputError(f"{folder}: has both {paths[standard].name!r} and {name!r}; remove one")
        if standard in MAX_KIB:
            paths[standard] = folder / name
    return paths


def _read(path: Path) -> bytes:
    limit = MAX_KIB[standard_name(path.name)]
    try:
        # Opening a FIFO would otherwise stall every guest.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            facts = os.fstat(file.fileno())
            if not stat.S_ISREG(facts.st_mode):
                raise InputError(f"{path}: is not a regular file")
            if facts.st_size > limit * 1024:
                raise InputError(f"{path}: is larger than the limit of {limit} KiB")
            return file.read(facts.st_size)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _read_json(path: Path | None) -> bytes:
    """Return the file as plain UTF-8, which is all that guests read."""
    if path is None:
        return b"{}"
    content = _read(path)
    try:
        source = text.decode(content).strip() or "{}"
        document = json.loads(source)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path}: is not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply") from None
    if standard_name(path.name) == NETWORK_DATA:
        _check_network_data(path, document)
    return source.encode()


def _check_network_data(path: Path, document: object) -> None:
    if not isinstance(document, dict):
        raise InputError(f"{path}: must be a JSON object with links, networks and services")
    for key, required in (("links", ("id", "type")), ("networks", ("id", "type", "link"))):
        entries = document.get(key, [])
        if not isinstance(entries, list):
            raise InputError(f"{path}: {key} must be a list")
        for number, entry in enumerate(entries):
            for field in required:
                if not isinstance(entry, dict) or not isinstance(entry.get(field), str):
                    raise InputError(f"{path}: {key}[{number}] needs a string {field!r}")


def _parse_settings(content: bytes) -> dict[str, object]:
    written = toml.parse(content)
    settings: dict[str, object] = {}
    for spelling, value in written.items():
        key = standard_name(spelling)
        if key not in _KEYS:
            hint = text.suggestion(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
            raise InputError(f"unknown key {text.shown(spelling)}{hint}")
        if key in settings:
            raise InputError(f"{key} is set twice")
        settings[key] = value
    return settings


def _line(settings: Mapping[str, object], key: str) -> str | None:
    if key not in settings:
        return None
    value = settings[key]
    if not isinstance(value, str):
        raise InputError(f"{key} must be a string in quotes")
    value = value.strip()
    if not _LINE.fullmatch(value):
        raise InputError(f"{key} must be one line of 1 to 255 characters")
    return value


def _hostname(chosen: str | None, fallback: str) -> str:
    if chosen is None:
        return re.sub(r"[^a-z0-9]+", "-", fallback.lower())[:63].strip("-") or "instance"
    if not _HOSTNAME.fullmatch(chosen):
        raise InputError(
            f"hostname {text.shown(chosen)} must be labels of up to 63 letters, digits and '-', joined by '.'"
        )
    return chosen


def _public_keys(value: object) -> dict[str, str]:
    if isinstance(value, str):
        value = [line for line in value.splitlines() if line.strip()]
    if isinstance(value, list):
        value = {f"key{number}": key for number, key in enumerate(value)}
    if not isinstance(value, dict):
        raise InputError("public_keys must be a string, a list of strings or a table of them")
    keys = {}
    for name, key in value.items():
        _refuse_misplaced("public_keys", name, _KEYS)
        if not _KEY_NAME.fullmatch(name):
            raise InputError(f"public_keys: name {text.shown(name)} must be letters, digits or '@._- '")
        if isinstance(key, str) and "PRIVATE KEY" in key:
            raise InputError(f"public_keys: {name} is a private key; use the contents of the .pub file")
        if not isinstance(key, str) or len(key.split()) < 2 or len(key.strip().splitlines()) > 1:
            raise InputError(f"public_keys: {name} must be one line such as 'ssh-ed25519 AAAA...'")
        keys[name] = key.strip()
    return keys


def _meta(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise InputError("meta must be a table")
    meta = {}
    for key, value in table.items():
        # The other settings' names are common as metadata keys.
        _refuse_misplaced("meta", key, ("project_id", "public_keys"))
        if not isinstance(value, str | int):
            raise InputError(f"meta: {text.shown(key)} must be a string in quotes")
        # Nova's values are always strings.
        meta[key] = str(value).lower() if isinstance(value, bool) else str(value)
    return meta


def _refuse_misplaced(table: str, key: str, settings: Sequence[str]) -> None:
    # In TOML, a line added at the end of the file joins the last table.
    if standard_name(key) in settings:
        raise InputError(f"{table}: {standard_name(key)} is a setting; move it above the first [table]")
