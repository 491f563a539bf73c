"""Read options from files as people save them, with errors that name the file, line and key."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from oslo_config import cfg

from doorstep.common import syscalls
from doorstep.common.errors import InputError
from doorstep.common.model import text
from doorstep.common.model.channel_parser import parse_endpoint
from doorstep.common.model.channels import Endpoint

MAX_BYTES = 2**20
MAX_LINE_LENGTH = 16384
MAX_OPTIONS = 5000
# Each $ can multiply the length of a value, and of the values that refer to it.
MAX_REFERENCES = 16

_OWN_SECTIONS = ("doorstep", "metadata_policy", "identity", "inbound", "issuer")
_SECTION = re.compile(r"\s*\[([^\]]*)\]\s*([#;].*)?")
_ASSIGNMENT = re.compile(r"\s*([\w.-]+)\s*=(.*)")
Value = TypeVar("Value")
# These are the definitions of a program's options, by section.
Options = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, slots=True)
class Mention:
    """An option is set at this place."""

    file: Path
    line: int
    section: str
    key: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: [{self.section}] {self.key}"


def read_files(paths: Sequence[Path], known: Options) -> "Reader":
    """Later files win."""
    mentions: list[Mention] = []
    cleaned = [_clean(path, mentions) for path in paths]
    _refuse_unknown(mentions, known)
    _refuse_runaway_references("".join(cleaned), known)
    return Reader(_parse(cleaned, known), mentions)


def variable_of(section: str, key: str) -> str:
    """Return the environment variable that overrides an option, as oslo.config names it."""
    return f"OS_{section}__{key}".upper()


def _clean(path: Path, mentions: list[Mention]) -> str:
    """oslo.config takes neither a BOM, nor an indented or upper-case key, so tidy those first."""
    try:
        if path.is_fifo() and path.suffix == ".conf":
            raise InputError("it is a pipe, not a file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError("the file is larger than 1 MiB")
        lines = text.decode(data).split("\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    section, in_value = None, False
    for index, line in enumerate(lines):
        continues = in_value and line[:1].isspace() and bool(line.strip())
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {index + 1}: the line is longer than {MAX_LINE_LENGTH} characters")
        if len(mentions) > MAX_OPTIONS:
            raise InputError(f"{path}, line {index + 1}: more than {MAX_OPTIONS} options are set")
        if (header := _SECTION.fullmatch(line)) and (name := header[1].strip().lower()):
            section, in_value = "DEFAULT" if name == "default" else name, False
            lines[index] = f"[{section}]"
        elif not line.strip() or line.lstrip()[0] in "#;":
            lines[index], in_value = "", False
        elif pair := _ASSIGNMENT.fullmatch(line) or re.fullmatch(r"([\w.-]+)\s*:(.*)", line):
            if section is None:
                raise InputError(f"{path}, line {index + 1}: an option comes before any [section]")
            mentions.append(Mention(path, index + 1, section, pair[1].lower()))
            # oslo.config would fetch what config_source names, and hold up the agent meanwhile.
            key = "unused" if pair[1].lower() == "config_source" else pair[1].lower()
            lines[index], in_value = f"{key} ={pair[2]}", True
        elif not continues:
            # The line itself is not shown: it may hold a secret.
            raise InputError(f"{path}, line {index + 1}: expected [section] or key = value")
    return "\n".join(lines) + "\n"


def _refuse_unknown(mentions: Sequence[Mention], known: Options) -> None:
    """Refuse unknown keys in our own sections only, since the others belong to Neutron too."""
    homes = {option.name: section for section, options in known.items() for option in options}
    for mention in mentions:
        home = homes.get(mention.key)
        if mention.section in _OWN_SECTIONS and mention.section in known and home != mention.section:
            hint = f"; it belongs in [{home}]" if home else text.suggestion(mention.key, homes)
            raise InputError(f"{mention} is unknown{hint}")


def _refuse_runaway_references(content: str, known: Options) -> None:
    names = {option.name for options in known.values() for option in options}
    values = re.findall(rf"^(?:{'|'.join(names)}) =(.*(?:\n[ \t].*)*)", content, re.MULTILINE)
    if sum(len(re.findall(r"\$[{\w]", value.replace("$$", ""))) for value in values) > MAX_REFERENCES:
        raise InputError(
            f"the options refer to each other with $ more than {MAX_REFERENCES} times; write $$ for a dollar"
        )
    if any(len(value) > MAX_LINE_LENGTH for value in values):
        raise InputError(f"an option's value is longer than {MAX_LINE_LENGTH} characters")


def _parse(contents: Sequence[str], known: Options) -> Any:
    logging.getLogger("oslo_config").setLevel(logging.CRITICAL)
    parsed = cfg.ConfigOpts()
    for section, options in known.items():
        parsed.register_opts(options, group=None if section == "DEFAULT" else section)
    with ExitStack() as stack:
        arguments = []
        for content in contents:
            file = stack.enter_context(open(syscalls.memfd_create("config"), "w", encoding="utf-8"))
            file.write(content)
            file.flush()
            arguments += ["--config-file", f"/proc/self/fd/{file.fileno()}"]
        parsed(arguments, "doorstep", default_config_files=[], default_config_dirs=[], use_env=True)
    return parsed


class Reader:
    def __init__(self, parsed: Any, mentions: Sequence[Mention]) -> None:
        self.parsed, self.mentions = parsed, mentions
        self._places = {(mention.section, mention.key): mention for mention in mentions}

    def error(self, section: str, key: str, cause: object) -> InputError:
        if (variable := variable_of(section, key)) in os.environ:
            return InputError(f"the variable {variable}: {cause}")
        return InputError(f"{self._places.get((section, key), f'[{section}] {key}')}: {cause}")

    def raw(self, section: str, key: str) -> Any:
        try:
            return (self.parsed if section == "DEFAULT" else self.parsed[section])[key]
        except cfg.NoSuchOptError:
            raise self.error(section, key, "a $ refers to an unknown option; write $$ for a dollar") from None
        except (ValueError, cfg.Error, RecursionError) as error:
            cause = str(error).rpartition("is not valid: ")[2].splitlines()[0]
            raise self.error(section, key, cause) from None

    def optional(self, section: str, key: str, convert: Callable[[Any], Value]) -> Value | None:
        value = self.raw(section, key)
        try:
            return convert(value) if value else None
        except InputError as error:
            raise self.error(section, key, error) from None

    def required(self, section: str, key: str, convert: Callable[[Any], Value]) -> Value:
        value = self.optional(section, key, convert)
        if value is None:
            raise self.error(section, key, "must not be empty")
        return value

    def number(self, section: str, key: str) -> int:
        value = self.raw(section, key)
        if value is None:
            raise self.error(section, key, "must be a number")
        return int(value)


def as_path(value: str) -> Path:
    if "\0" in value:
        raise InputError("is not a path")
    return Path(os.path.abspath(os.path.expanduser(value)))


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(value: str) -> str:
        if value.lower() not in choices:
            raise InputError(f"must be {' or '.join(choices)}, not {text.shown(value)}")
        return value.lower()

    return choose


def as_listen(value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not host or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise InputError(f"{text.shown(value)} must be HOST:PORT")
    return host.strip("[]"), int(port)


def as_origin(value: str) -> Endpoint:
    """Parse the issuer's URL. HAProxy can hold a certificate only to a name."""
    found = re.fullmatch(r"https://([^/?#@]+)/?", value, re.IGNORECASE)
    if not found or not (origin := parse_endpoint(found[1], 443)).is_name:
        raise InputError(f"{text.shown(value)} must be https://NAME or https://NAME:PORT, with a DNS name")
    return origin
