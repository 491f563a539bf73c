"""Work out which value of each key is in force for a VM, and why. The agent and the `openstack` command share this."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from doorstep.common.model.policy import KEYS, Overrides, Policy, Value, looseness


class Layers(NamedTuple):
    """The owners of a port and of its network have set these keys."""

    port_id: str
    network: Overrides = ()
    port: Overrides = ()
    # The network belongs to another project than the port.
    network_is_foreign: bool = False


class Choice(NamedTuple):
    value: Value
    # This is "default", "host", "network" or "port".
    setter: str
    # This says what else was asked for, and why that lost.
    why: str = ""


Choices = Mapping[str, Choice]


def for_port(host: Overrides, enforced: Container[str], layers: Layers) -> dict[str, Choice]:
    chosen = {key: Choice(getattr(Policy(), key), "default") for key in KEYS}
    floor = chosen | {key: Choice(value, "host") for key, value in host}
    chosen = dict(floor)
    for setter, keys in (("network", layers.network), ("port", layers.port)):
        for key, value in keys:
            is_looser = looseness(key, value) > looseness(key, floor[key].value)
            if is_looser and key in enforced:
                chosen[key] = floor[key]._replace(why=f"the host enforces it, so the {setter} cannot loosen it")
            elif is_looser and setter == "network" and layers.network_is_foreign:
                chosen[key] = floor[key]._replace(why="another project's network cannot loosen it")
            else:
                chosen[key] = Choice(value, setter)
    return chosen


def strictest(own: Choices, others: Iterable[tuple[str, Choices]]) -> dict[str, Choice]:
    """Tighten a port's choices by those of its VM's other ports, which are given with their IDs."""
    chosen = dict(own)
    for port_id, theirs in others:
        for key, choice in theirs.items():
            if looseness(key, choice.value) < looseness(key, chosen[key].value):
                chosen[key] = choice._replace(why=f"the VM's port {port_id} is the strictest")
    return chosen


def by_owners(choices: Choices) -> dict[str, Choice]:
    return {key: each for key, each in choices.items() if each.setter in ("network", "port")}


def policy_of(choices: Choices) -> Policy:
    values: dict[str, Any] = {key: each.value for key, each in choices.items()}
    return Policy(**values)
