"""Whatever a guest sends to the resolver gets a well-formed answer to that question, or none."""

from types import SimpleNamespace

import dns.message
from hypothesis import given
from hypothesis import strategies as st

from doorstep.responder.resolver.names import Names
from tests.unit.support import a_listener, a_port, planned, services

PLAN = planned(a_port(), offered=services(a_listener(port=443, names=["*.a.example"], networks=["*"])))[0]
NAMES = Names(SimpleNamespace(channels=PLAN.table.channels, grants=PLAN.table.grants, observers=[]))
QUERY = dns.message.make_query("b.a.example", "A", use_edns=0, id=7).to_wire()


@given(
    st.dictionaries(st.integers(0, len(QUERY) - 1), st.integers(0, 255), max_size=3), st.integers(0, 60), st.booleans()
)
def test_a_mangled_query_is_answered_dropped_or_passed_on(changes, length, has_backends):
    query = bytes(changes.get(place, each) for place, each in enumerate(QUERY))[:length]
    answer = NAMES.answer(query, PLAN.ports["port0"].entry, has_backends)
    assert answer is not None or has_backends
    if answer:
        parsed = dns.message.from_wire(answer, question_only=True)
        assert (answer[:2], bool(answer[2] & 0x80), query[2] & 0x80) == (query[:2], True, 0)
        assert not answer[7] or str(parsed.question[0].name).lower().endswith(".a.example.")


def test_the_query_itself_is_answered():
    [records] = dns.message.from_wire(NAMES.answer(QUERY, PLAN.ports["port0"].entry, True)).answer
    assert records.to_text() == "b.a.example. 30 IN A 169.254.169.254"
