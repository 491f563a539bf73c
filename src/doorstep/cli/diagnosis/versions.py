"""Find the versions and build options of what Doorstep runs on, and say what is too old or missing."""

import os
import platform
import re
import shutil
from dataclasses import dataclass

import ovs.version

from doorstep.common.config.settings import Settings
from doorstep.common.errors import HostError
from doorstep.hypervisor import commands, links

_OLDEST_LIBRARY = "3.3"
# Each need of Doorstep's is met by any one of these words in HAProxy's feature list.
_HAPROXY_FEATURES = {
    "Lua": {"+LUA"},
    "OpenSSL": {"+OPENSSL"},
    "namespaces": {"+NS"},
    "PCRE": {"+PCRE", "+PCRE2", "+STATIC_PCRE", "+STATIC_PCRE2"},
}
# An ordinary user's PATH often lacks the folders in which root finds these programs.
_ROOT_PATH = "/usr/local/sbin:/usr/sbin:/sbin"


@dataclass(frozen=True, slots=True)
class _Program:
    name: str
    option: str
    # The version follows this in the program's output.
    before_version: str
    package: str
    oldest: str = "0"


_HAPROXY = _Program("haproxy", "-vv", "Proxy version ", "HAProxy", "2.6")
_TOOLS = (
    _Program("ip", "-V", "iproute2-", "iproute2"),
    _Program("ss", "-V", "iproute2-", "iproute2"),
    _Program("ovs-ofctl", "--version", "(Open vSwitch) ", "Open vSwitch", "2.17"),
)
_TRACER = _Program("ovs-appctl", "--version", "(Open vSwitch) ", "Open vSwitch", "2.17")
_OVN = _Program("ovn-controller", "--version", "ovn-controller ", "OVN", "22.03")


class Survey:
    """Making one runs each program, only to ask for its version."""

    def __init__(self) -> None:
        self.found = [f"Linux {platform.release()} {'with' if links.has_ipv6() else 'without'} IPv6"]
        self.found += [f"Python {platform.python_version()}", f"ovs library {ovs.version.VERSION}"]
        # The agent cannot serve guests with any of these faults.
        self.faults: list[str] = []
        self.notes: list[str] = []
        if _numbers(ovs.version.VERSION) < _numbers(_OLDEST_LIBRARY):
            self.faults.append(f"the ovs library {ovs.version.VERSION} is too old; install {_OLDEST_LIBRARY} or later")
        if output := self._ask(_HAPROXY, self.faults):
            self._check_build(set(output.split()))
        for program in _TOOLS:
            self._ask(program, self.faults)
        # Only `doorstep trace` runs this one.
        self._ask(_TRACER, self.notes)
        # Doorstep never runs this one, and the copy that the host runs may be in another container.
        if _find(_OVN):
            self._ask(_OVN, self.notes)

    def _ask(self, program: _Program, complaints: list[str]) -> str | None:
        """Record the program's version, and return all that it printed, or None if it gave no version."""
        path = _find(program)
        if path is None:
            complaints.append(f"{program.name} is not on PATH; install {program.package}")
            return None
        try:
            output = commands.run([path, program.option])
        except HostError as error:
            complaints.append(f"{error}; install {program.package}")
            return None
        version = re.search(re.escape(program.before_version) + r"([^\s,]*\d[^\s,]*)", output)
        if version is None:
            complaints.append(f"{path} gives no version of {program.package}; install {program.package}")
            return None
        self.found.append(f"{program.name} {version[1]}")
        if _numbers(version[1]) < _numbers(program.oldest):
            complaints.append(
                f"{program.name} {version[1]} is too old; install {program.package} {program.oldest} or later"
            )
        return output

    def _check_build(self, words: set[str]) -> None:
        if present := [name for name, flags in _HAPROXY_FEATURES.items() if flags & words]:
            self.found[-1] += f" with {', '.join(present)}"
        if absent := [name for name in _HAPROXY_FEATURES if name not in present]:
            self.faults.append(f"haproxy was built without {', '.join(absent)}; install a build that has them all")


def is_hypervisor(settings: Settings) -> bool:
    """Return whether this machine has the sockets of the switch that the options name."""
    database = settings.ovsdb.removeprefix("unix:")
    return os.path.exists(database) or os.path.exists(settings.ovs_rundir / "db.sock")


def _find(program: _Program) -> str | None:
    return shutil.which(program.name) or (shutil.which(program.name, path=_ROOT_PATH) if os.geteuid() else None)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
