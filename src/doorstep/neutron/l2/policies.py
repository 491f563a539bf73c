"""Add metadata policies to a port's facts. No I/O."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from doorstep.common.contracts import records
from doorstep.common.contracts.records import PortFacts


class Policies(NamedTuple):
    """The plugin was last asked about these ports, and their networks."""

    port_ids: Container[str]
    # Each of them that has a policy maps to its record.
    by_owner: Mapping[str, str]


def with_policies(facts: PortFacts, stored: PortFacts | None, known: Policies, has_plugin: bool) -> PortFacts:
    """A port keeps the policies that it has until the plugin says otherwise, and a new port waits for them."""
    if facts.port_id in known.port_ids:
        found = (known.by_owner.get(each) for each in (facts.network_id, facts.port_id))
        network, port = (records.decode_policy(each, []) for each in found)
        return replace(facts, network_policy=network, policy=port)
    if stored and stored.port_id == facts.port_id and not stored.awaits_policy:
        return replace(facts, network_policy=stored.network_policy, policy=stored.policy)
    return replace(facts, awaits_policy=has_plugin)
