"""Each step of a trace has one of these results."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    ok: bool
    finding: str
    # What to do about it, where it is broken.
    remedy: str | None = None


class BrokenError(Exception):
    """This ends a trace at the step that raises it."""

    def __init__(self, finding: str, remedy: str, step: str | None = None) -> None:
        super().__init__(finding)
        self.finding, self.remedy, self.step = finding, remedy, step


# The agent repairs all that it owns within seconds.
SEE_AGENT = "start the agent if it is stopped, since it repairs this; otherwise see `doorstep status` and its log"
