"""Refuse a Neutron that is too old. An older one would load the code, and then fail at every port."""

from importlib import metadata

_OLDEST = 26


def refusal() -> str | None:
    """Return why Doorstep cannot run in the installed Neutron, or None if it can."""
    version = metadata.version("neutron")
    # A build from a checkout without tags calls itself 0.x, whatever its age.
    if 0 < int(version.partition(".")[0]) < _OLDEST:
        return f"it needs Neutron {_OLDEST} (OpenStack 2025.1) or later, and this is Neutron {version}"
    return None
