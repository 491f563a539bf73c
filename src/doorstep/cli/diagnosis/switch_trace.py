"""Ask ovs-vswitchd what it would do with a packet. None is sent."""

import re
from dataclasses import dataclass
from pathlib import Path

from doorstep.common.errors import HostError
from doorstep.hypervisor import commands

_RULE = re.compile(r"\s*(\d+)\. .*priority (\d+)(?:, cookie 0x([0-9a-f]+))?$")
_BRIDGE = re.compile(r'\s*bridge\("(.+)"\)$')
_OUTPUT = re.compile(r"\s*(?:output:|-> output port is )(\d+)$")
# More than any pipeline of OVN's has.
_CONNTRACK_LOOKUPS = 6


@dataclass(frozen=True, slots=True)
class Rule:
    table: int
    priority: int
    cookie: int


@dataclass(frozen=True, slots=True)
class Journey:
    # This is a bridge and a port number.
    outputs: frozenset[tuple[str, int]]
    # These are in the order in which they matched.
    rules: tuple[Rule, ...]


def follow(rundir: Path, bridge: str, packet: str, is_reply: bool = False) -> Journey:
    conntrack = ["--ct-next", "trk,est,rpl"] * _CONNTRACK_LOOKUPS if is_reply else []
    command = ["ovs-appctl", "--timeout=10", "-t", str(_control_socket(rundir)), "--", "ofproto/trace"]
    text = commands.run([*command, bridge, packet, *conntrack])
    outputs, rules = set(), []
    # Each depth of indentation has its bridge, since a trace comes back from a patch port.
    bridges: dict[int, str] = {}
    for line in text.splitlines():
        depth = len(line) - len(line.lstrip())
        if found := _BRIDGE.match(line):
            bridges = {at: name for at, name in bridges.items() if at < depth} | {depth: found[1]}
        elif found := _RULE.match(line):
            rules.append(Rule(int(found[1]), int(found[2]), int(found[3] or "0", 16)))
        elif found := _OUTPUT.match(line):
            outputs.add((bridges.get(max((at for at in bridges if at < depth), default=0), bridge), int(found[1])))
    return Journey(frozenset(outputs), tuple(rules))


def _control_socket(rundir: Path) -> Path:
    sockets = sorted(rundir.glob("ovs-vswitchd.*ctl"), key=lambda path: path.stat().st_mtime)
    if not sockets:
        raise HostError(f"ovs-vswitchd has no control socket in {rundir}")
    return sockets[-1]
