"""Define what `doorstep rehearse` finds, and `doorstep takeover` acts on."""

from msgspec import Struct

from doorstep.common.contracts.troubles import Trouble


class RehearsedPort(Struct, frozen=True, kw_only=True):
    port_id: str
    instance_id: str | None
    served: bool
    # This is None if Nova was not asked, or gave no answer.
    nova_status: int | None = None
    # Its guest would get no metadata from Doorstep, and may be getting some now.
    lost: bool
    reason: str | None = None


class Rehearsal(Struct, frozen=True, kw_only=True):
    driver: str
    ports: tuple[RehearsedPort, ...]
    # These would keep any guest from its metadata, future ones too.
    troubles: tuple[Trouble, ...]
    notes: tuple[str, ...]

    @property
    def lost(self) -> list[RehearsedPort]:
        return [port for port in self.ports if port.lost]
