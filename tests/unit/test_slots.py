from hypothesis import given
from hypothesis import strategies as st

from doorstep.agent.plan.slots import Slot, SlotPool, owners_of
from doorstep.common.model.addresses import SLOT_COUNT
from tests.unit.support import INSTANCES, a_port

EMPTY = SlotPool({})


def test_an_owner_keeps_its_slot_and_a_clash_takes_the_next():
    pool = EMPTY.given_to({4 + SLOT_COUNT}).given_to({4, 4 + SLOT_COUNT, SLOT_COUNT - 1, 2 * SLOT_COUNT - 1})
    assert pool.assigned == {4 + SLOT_COUNT: 5, 4: 6, SLOT_COUNT - 1: SLOT_COUNT, 2 * SLOT_COUNT - 1: 1}


def test_a_slot_is_not_reused_until_it_has_drained():
    heir = {4 + SLOT_COUNT}
    assert EMPTY.given_to({4}).given_to(heir).assigned == {4 + SLOT_COUNT: 6}
    left = EMPTY.given_to({4}).given_to(set())
    assert left.drained(connected={5}).given_to(heir).assigned == {4 + SLOT_COUNT: 6}
    assert left.drained(connected=set()).given_to(heir).assigned == {4 + SLOT_COUNT: 5}


def test_a_full_pool_leaves_new_owners_out():
    pool = SlotPool({4: 77}, frozenset(range(1, SLOT_COUNT + 1)) - {77, 9})
    assert pool.given_to({4, 20, 30}).assigned == {4: 77, 20: 9}


def test_the_pool_is_recovered_from_cookies_and_connections():
    cookies = [Slot("", 0xABCDE12345, 7).cookie, 0, 0xD2 << 56 | 9]
    assert cookies[0] == 0xD1ABCDE123450007
    assert SlotPool.recovered(cookies, connected={7, 8}) == SlotPool({0xABCDE12345: 7}, frozenset({8}))


def test_the_cookies_of_lost_slots_are_named():
    pool = EMPTY.given_to({4, 9})
    assert pool.cookies_lost_in(pool.given_to({9, 11})) == {Slot("", 4, 5).cookie}


def test_a_port_that_passes_to_another_instance_has_other_owners():
    assert set(owners_of(a_port()).values()).isdisjoint(owners_of(a_port(instance_id=INSTANCES[1])).values())


owners = st.sets(st.builds(lambda slot, lap: slot + lap * SLOT_COUNT, st.integers(0, 3), st.integers(0, 3)))


@given(st.lists(st.tuples(owners, st.sets(st.integers(1, 20)))))
def test_a_slot_with_a_connection_never_changes_hands(rounds):
    pool, connected = EMPTY, {}
    for wanted, still_connected in rounds:
        pool = pool.given_to(wanted)
        assert pool.assigned.keys() == wanted and len(set(pool.assigned.values())) == len(wanted)
        for owner, number in pool.assigned.items():
            assert connected.setdefault(number, owner) == owner
        connected = {number: owner for number, owner in connected.items() if number in still_connected}
        pool = pool.drained(connected.keys())
