"""Answer the names of a guest's own channels. Every other query is for the channel's backends."""

import functools
from collections import defaultdict

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from doorstep.common.contracts.grants import is_granted
from doorstep.common.contracts.table import GuestEntry
from doorstep.common.model.addresses import METADATA_V4
from doorstep.common.model.channels import KMS_PORT
from doorstep.responder.table import LiveTable

# Windows looks for this below its own DNS suffix. An SRV record needs a name to point at, and ICANN keeps
# `internal` for private use.
_KMS_SERVICE, _KMS_HOST = (b"_vlmcs", b"_tcp"), "kms.doorstep.internal"
_TTL = 30
_HEADER_BYTES, _ID_BYTES = 12, 2
Labels = tuple[bytes, ...]


class Names:
    def __init__(self, known: LiveTable) -> None:
        self._table = known
        self._listeners: dict[Labels, list[str]] = {}
        known.observers.append(self._follow_table)
        self._follow_table()
        # dnspython imports each kind of record when it first meets it, which must be while this process is root.
        for kind in ("A", "SRV"):
            _answer(dns.message.make_query(_KMS_HOST, kind, use_edns=0).to_wire()[_ID_BYTES:], kind)

    def answer(self, query: bytes, guest: GuestEntry, has_backends: bool) -> bytes | None:
        """Return the answer, nothing for what is not a query, or None if a backend is to answer."""
        try:
            name, size = dns.name.from_wire(query, _HEADER_BYTES)
        except dns.exception.DNSException:
            return b""
        labels = tuple(map(bytes.lower, name.labels[:-1]))
        if labels[:2] == _KMS_SERVICE and self._is_open(_KMS_SERVICE, guest):
            record = "SRV"
        elif labels != _KMS_SERVICE and (self._is_open(labels, guest) or self._is_open((b"*", *labels[1:]), guest)):
            record = "A"
        elif has_backends:
            return None
        else:
            record = ""
        # Only the header and the question decide the answer, so one that is kept serves every ID and cookie.
        rest = _answer(query[_ID_BYTES : _HEADER_BYTES + size + 4], record)
        return rest and query[:_ID_BYTES] + rest

    def _is_open(self, labels: Labels, guest: GuestEntry) -> bool:
        return any(is_granted(self._table.grants, each, guest) for each in self._listeners.get(labels, ()))

    def _follow_table(self) -> None:
        self._listeners = defaultdict(list)
        for listener, entry in self._table.channels.items():
            for name in (*entry.names, *((_KMS_HOST, "_vlmcs._tcp") if entry.announces == "kms" else ())):
                self._listeners[tuple(name.encode().split(b"."))].append(listener)


@functools.lru_cache(1024)
def _answer(question: bytes, record: str) -> bytes:
    """The name has one record of this type, or is not ours. Both messages are without their ID."""
    try:
        query = dns.message.from_wire(bytes(_ID_BYTES) + question, question_only=True, ignore_trailing=True)
        response, [asked] = dns.message.make_response(query, recursion_available=True), query.question
    except (dns.exception.DNSException, ValueError):
        return b""
    # A query's only additional record is that of EDNS.
    response.use_edns(0 if any(question[8:10]) else None)
    if not record or query.opcode() != dns.opcode.QUERY or asked.rdclass != dns.rdataclass.IN:
        response.set_rcode(dns.rcode.REFUSED)
    else:
        response.flags |= dns.flags.AA
        if dns.rdatatype.to_text(asked.rdtype) in (record, "ANY"):
            value = METADATA_V4 if record == "A" else f"0 0 {KMS_PORT} {_KMS_HOST}."
            response.answer.append(dns.rrset.from_text(asked.name, _TTL, "IN", record, value))
            if record == "SRV":
                response.additional.append(dns.rrset.from_text(f"{_KMS_HOST}.", _TTL, "IN", "A", METADATA_V4))
    return response.to_wire()[_ID_BYTES:]
