from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Trouble:
    """Something that keeps the host from serving all that it should."""

    # Stable, for programs.
    code: str
    message: str
