"""Plan the headers that an HTTP channel takes from a guest's request, and those that it adds."""

import base64
from collections.abc import Iterator

from doorstep.agent.plan.haproxy.syntax import guest, literal
from doorstep.agent.snapshot import Listener
from doorstep.common.model.channels import Channel, Part

_PLACEHOLDERS = {
    "instance_id": guest("confirmed_instance_id", "sess"),
    "project_id": guest("project_id", "sess"),
    "network_id": guest("network_id", "sess"),
    "port_id": guest("port_id", "sess"),
    "guest_address": "var(sess.address)",
}
# A backend might believe these, whoever sent them.
_NEVER_FROM_GUESTS = (
    *("x-instance-id.*", "x-tenant-id", "x-metadata-provider.*", "x-doorstep-.*"),
    *("x-forwarded-.*", "forwarded", "x-real-ip", "connection"),
)


def dropped(channel: Channel) -> str:
    """Return a pattern for their names. Some servers read "_" as "-"."""
    names = [*_NEVER_FROM_GUESTS, *(name.lower() for name, _ in channel.headers)]
    return "|".join(name.replace("_", "-").replace("-", "[-_]") for name in names)


def added(listener: Listener) -> Iterator[tuple[str, str]]:
    channel, secrets = listener.channel, listener.credentials.secrets

    def rendered(part: Part) -> str:
        if part.kind == "placeholder":
            return f"%[{_PLACEHOLDERS[part.value]}]"
        return literal(secrets[part.value] if part.kind == "secret" else part.value.encode())

    yield "X-Forwarded-For", "%[var(sess.address)]"
    for name, parts in channel.headers:
        yield name, "".join(map(rendered, parts))
    if channel.signing_key:
        claims = ";".join(f"{name}=%[{sample}]" for name, sample in _PLACEHOLDERS.items())
        key = base64.b64encode(secrets[channel.signing_key]).decode()
        yield "X-Doorstep-Identity", f"v=1;channel={channel.name};{claims};time=%[date]"
        yield "X-Doorstep-Signature", f"%[req.fhdr(x-doorstep-identity),hmac(sha256,{key}),hex,lower]"


def added_bytes(listener: Listener) -> int:
    """Return the most that the channel's own headers can add. No placeholder's value is over 128 bytes."""

    def size(part: Part) -> int:
        if part.kind == "placeholder":
            return 128
        return len(listener.credentials.secrets[part.value] if part.kind == "secret" else part.value)

    return sum(len(name) + 8 + sum(map(size, parts)) for name, parts in listener.channel.headers)
