"""The sources work out only what a change can reach, and must end as if they had read everything afresh."""

from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from doorstep.agent.sources.ovn.bindings import Binding, Localport
from doorstep.agent.sources.ovn.ports import Joiner, Knowledge
from doorstep.agent.sources.ovs import OvsSource
from doorstep.common.changes import Distinct, changed_keys, patched
from doorstep.common.contracts import records
from doorstep.common.model.switch import OWNER_KEY, Interface, Switch
from doorstep.common.ovsdb.local import LocalDatabase

NAMES, LOCALPORTS, DATAPATHS = ("a", "b", "c", "d", "e"), ("meta1", "meta2"), (1, 2)
MACS = [f"fa:16:3e:00:00:0{number}" for number in range(6)]
INSTANCE = "0" * 8 + "-0000" * 3 + "-" + "0" * 12
names, datapaths, chassis = st.sampled_from(NAMES), st.sampled_from(DATAPATHS), st.sampled_from([None, 1, 1, 2])
macs = st.sampled_from(MACS)


class Southbound(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.known, self.joiner = Knowledge(1), Joiner()
        for number, name in enumerate(NAMES):
            self.binding_changes(name, 1, 1, None, None, MACS[number], MACS[number])
            self.interface_is_plugged(name)
        self.localport_changes("meta1", 1)
        self.all_rows_are_confirmed()

    def put(self, field, key, value):
        entries = {**getattr(self.known, field), key: value}
        self.known = replace(self.known, **{field: {key: value for key, value in entries.items() if value}})

    @rule(name=names, datapath=datapaths, at=chassis, to=chassis, parent=st.none() | names, mac=macs, pair=macs)
    def binding_changes(self, name, datapath, at, to, parent, mac, pair):
        place = datapath, at, frozenset(filter(None, [to])), parent, 5, INSTANCE, frozenset([mac, pair])
        self.put("bindings", name, Binding(name, name == "e", *place, None, name, "p", "n", mac))

    @rule(name=st.sampled_from(LOCALPORTS), datapath=datapaths)
    def localport_changes(self, name, datapath):
        self.put("localports", name, Localport(name, datapath, "ovnmeta-n", "fa:16:3e:00:01:00", None, (), ()))

    @rule(name=st.sampled_from(NAMES + LOCALPORTS))
    def interface_is_plugged(self, name):
        self.put("interfaces", name, Interface(f"tap{name}", "br-int", 1, {}, 0, {}))

    @rule(field=st.sampled_from(["bindings", "localports", "interfaces"]), name=st.sampled_from(NAMES + LOCALPORTS))
    def something_goes(self, field, name):
        self.put(field, name, None)

    @rule(own=chassis)
    def the_chassis_changes(self, own):
        self.known = replace(self.known, chassis=own)

    @rule(received=st.frozensets(names), searched=st.frozensets(datapaths))
    def some_rows_are_confirmed(self, received, searched):
        self.known = replace(self.known, received=dict.fromkeys(received, 1), searched=dict.fromkeys(searched, 1))
        self.joiner.follow(self.known)

    @rule()
    def all_rows_are_confirmed(self):
        self.some_rows_are_confirmed(frozenset(NAMES + LOCALPORTS), frozenset(DATAPATHS))
        fresh, seasoned = Joiner(), self.joiner
        fresh.follow(self.known)
        assert (seasoned.ports, seasoned.datapaths) == (fresh.ports, fresh.datapaths)
        assert seasoned.awaited() == fresh.awaited()


class LocalSwitch(RuleBasedStateMachine):
    """Rows 1 to 4 are each a port with one interface, on one of two bridges."""

    def __init__(self):
        super().__init__()
        self.rows = {"Open_vSwitch": {1: {"external_ids": {}}}, "Bridge": {}, "Port": {}, "Interface": {}}
        self.touched, self.homes = set(), {}
        self.seasoned = self.reader(lambda: self.touched)

    def reader(self, changes):
        local = LocalDatabase("unix:/nowhere")
        local.database = SimpleNamespace(rows=self.rows, take_changes=changes)
        return local

    def write(self, table, key, row):
        if self.rows[table].get(key) != row:
            self.touched.add((table, key))
            self.rows[table] = {key: row for key, row in {**self.rows[table], key: row}.items() if row}

    @rule(key=st.integers(1, 4), name=names, home=st.sampled_from([None, 1, 2]), ours=st.booleans(), facts=names)
    def port_changes(self, key, name, home, ours, facts):
        if name in [row["name"] for other, row in self.rows["Interface"].items() if other != key]:
            return
        self.homes[key] = home
        ids = {OWNER_KEY: "1"} if ours else {}
        interface = {"name": name, "ofport": key, "external_ids": ids, "mtu": None, "link_state": "up"}
        self.write("Interface", key, home and interface)
        self.write("Port", key, home and {"interfaces": (key,), "external_ids": {"facts": facts}})
        for bridge in (1, 2):
            ports = tuple(key for key, home in self.homes.items() if home == bridge)
            self.write(
                "Bridge", bridge, {"name": f"br{bridge}", "ports": ports, "datapath_type": "", "fail_mode": None}
            )

    @invariant()
    def it_reads_as_afresh(self):
        if self.touched:
            fresh = self.reader(lambda: {(table, key) for table, rows in self.rows.items() for key in rows})
            assert self.seasoned.switch() == fresh.switch()
            assert len(fresh.switch().interfaces | fresh.switch().own_interfaces) == len(self.rows["Interface"])
            self.touched = set()


TestSouthbound, TestLocalSwitch = Southbound.TestCase, LocalSwitch.TestCase
TestSouthbound.settings = settings(max_examples=150, stateful_step_count=50)
TestLocalSwitch.settings = settings(max_examples=40, stateful_step_count=20)


maybe_names = st.none() | names


@given(st.lists(st.tuples(names, maybe_names, maybe_names, st.sampled_from([None, INSTANCE, "other"]), st.booleans())))
def test_the_ovs_source_reads_as_afresh(edits):
    seasoned, interfaces = OvsSource(), {}
    for name, iface_id, port_id, vm_id, is_present in edits:
        ids = {key: value for key, value in (("iface-id", iface_id), ("vm-id", vm_id)) if value}
        facts = records.PortFacts(port_id or "x", "p", "n", MACS[0], ("10.0.0.5/24",), INSTANCE)
        port_ids = {records.FACTS_KEY: records.encode_facts(facts)} if port_id else {}
        interface = Interface(name, "br-int", 1, ids, 0, port_ids)
        interfaces = patched(interfaces, [name], {name: interface} if is_present else {})
        switch = Switch({}, {}, interfaces, {})
        assert seasoned.snapshot(switch) == OvsSource().snapshot(switch)


@given(st.lists(st.tuples(st.sets(names), st.dictionaries(names, st.integers(0, 3))), max_size=14), st.data())
def test_remembered_patches_give_what_a_whole_comparison_does(patches, data):
    versions, distinct = [{}], Distinct(lambda value: [value])
    for stale, fresh in patches:
        versions.append(patched(data.draw(st.sampled_from(versions[-2:][::-1])), stale, fresh))
        assert distinct.follow(versions[-1]) == set(versions[-1].values())
    for before in versions:
        for after in versions:
            assert changed_keys(before, after) == {key for key in NAMES if before.get(key) != after.get(key)}


def test_a_change_is_found_by_identity_and_what_is_equal_is_kept():
    base = {"same": [1], "equal": [2], "gone": [3]}
    assert changed_keys(base, {"same": base["same"], "equal": [2], "new": [4]}) == {"equal", "gone", "new"}
    assert patched(base, ["equal"], {"equal": [2]}) is base
    result = patched(base, ["equal", "gone"], {"equal": [2], "new": [4]})
    assert changed_keys(base, result) == {"gone", "new"}
