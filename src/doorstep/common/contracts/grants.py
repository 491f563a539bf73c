"""A grant opens one channel to the guests of one network and project, or to all guests.

The agent works the grants out. HAProxy, the responder and every report only look them up.
"""

from collections.abc import Container, Iterable, Mapping, Set

from doorstep.common.contracts.identity import Identity


def grant_to_all(listener: str) -> str:
    return f"{listener}/*"


def grant_to(listener: str, network_id: str, project_id: str) -> str:
    return f"{listener}/{network_id}/{project_id}"


def checked(listener: str) -> str:
    """The map of grants has this key for each channel whose backends HAProxy is to check."""
    return f"checked/{listener}"


def grants_for(listener: str, guest: Identity) -> tuple[str, str]:
    """Return the grants of which either would open the channel to the guest."""
    return grant_to_all(listener), grant_to(listener, guest.network_id, guest.project_id)


def is_granted(grants: Container[str], listener: str, guest: Identity) -> bool:
    return any(map(grants.__contains__, grants_for(listener, guest)))


def by_listener(grants: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for grant in grants:
        found.setdefault(grant.partition("/")[0], []).append(grant)
    return found


def listeners_in(grants: Iterable[str]) -> frozenset[str]:
    return frozenset(by_listener(grants))


def without(grants: Mapping[str, str], listeners: Set[str]) -> dict[str, str]:
    """Leave out the grants of these listeners, and their other keys."""
    return {key: value for key, value in grants.items() if listeners.isdisjoint(key.split("/")[:2])}
