"""Plan the headers that an HTTP channel takes from a guest's request, and those that it adds."""

import base64
from collections.abc import Iterator, Mapping, Sequence

from doorstep.agent.plan.haproxy.syntax import guest, literal
from doorstep.agent.snapshot import Listener
from doorstep.common.model.channel_parser import parse_template
from doorstep.common.model.channels import Channel, Part

# A line of HAProxy's configuration may have 64 words.
_MOST_CHECK_HEADERS = 16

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


# These would let a request past `allow`: some servers take its method or path from them, and an upgrade is a tunnel.
_OVERRIDES = "x-http-method.*", "x-method-override", "x-original-ur[il]", "x-rewrite-url", "upgrade"


def dropped(channel: Channel) -> str:
    """Return a pattern for their names. Some servers read "_" as "-"."""
    names = [
        *_NEVER_FROM_GUESTS,
        *(name.lower() for name, _ in channel.headers),
        *(_OVERRIDES if channel.allow else ()),
    ]
    return "|".join(name.replace("_", "-").replace("-", "[-_]") for name in names)


def added(listener: Listener) -> Iterator[tuple[str, str]]:
    channel, secrets = listener.channel, listener.credentials.secrets
    yield "X-Forwarded-For", "%[var(sess.address)]"
    for name, parts in channel.headers:
        yield name, _rendered(parts, secrets)
    if channel.signing_key:
        claims = ";".join(f"{name}=%[{sample}]" for name, sample in _PLACEHOLDERS.items())
        key = base64.b64encode(secrets[channel.signing_key]).decode()
        yield "X-Doorstep-Identity", f"v=1;channel={channel.name};{claims};time=%[date]"
        yield "X-Doorstep-Signature", f"%[req.fhdr(x-doorstep-identity),hmac(sha256,{key}),hex,lower]"


def for_check(listener: Listener, host: str) -> list[tuple[str, str]]:
    """A check has the headers of a request, but for those that name a guest."""
    fixed = [
        (name, parts) for name, parts in listener.channel.headers if all(each.kind != "placeholder" for each in parts)
    ]
    found = {name.lower(): (name, _rendered(parts, listener.credentials.secrets)) for name, parts in fixed}
    return list(({"host": ("Host", host)} | found).values())[:_MOST_CHECK_HEADERS]


def allowed(listener: Listener) -> Iterator[str]:
    """Yield each entry of `allow`. Its path ends in a slash, so that it matches only whole segments."""
    for method, path in map(str.split, listener.channel.allow):
        yield f"{method}\\ {_rendered(parse_template('an entry', path.removesuffix('/') + '/'), {})}"


def _rendered(parts: Sequence[Part], secrets: Mapping[str, bytes]) -> str:
    def rendered(part: Part) -> str:
        if part.kind == "placeholder":
            return f"%[{_PLACEHOLDERS[part.value]}]"
        return literal(secrets[part.value] if part.kind == "secret" else part.value.encode())

    return "".join(map(rendered, parts))


def added_bytes(listener: Listener) -> int:
    """Return the most that the channel's own headers can add. No placeholder's value is over 128 bytes."""

    def size(part: Part) -> int:
        if part.kind == "placeholder":
            return 128
        return len(listener.credentials.secrets[part.value] if part.kind == "secret" else part.value)

    return sum(len(name) + 8 + sum(map(size, parts)) for name, parts in listener.channel.headers)
