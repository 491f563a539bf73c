import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorstep.agent.sources.ovn.bindings import read_row
from doorstep.hypervisor.ovsdb.internals import Splitter
from tests.unit.strategies import json_values, mutations_of

MAC, PAIR = "fa:16:3e:00:00:09", "00:00:5e:00:01:01"


def row(*macs, kind="", **ids):
    known = {"project_id": "p", "network_name": "neutron-n", "cidrs": "10.0.0.5/24 fd00::5/64", **ids}
    # As OVN 22.03 has it, without port_security and the columns for migration.
    columns = {"logical_port": "port", "type": kind, "datapath": 1, "chassis": None, "parent_port": None, "tag": None}
    return {**columns, "mac": macs, "external_ids": {f"neutron:{key}": value for key, value in known.items()}}


@pytest.mark.parametrize(
    "others", [(), ("unknown",), (PAIR,), (f"{PAIR} 10.0.0.99",)], ids=["alone", "no security", "pair", "pair with IP"]
)
def test_a_ports_own_addresses_are_told_from_its_pairs(others):
    binding = read_row(row(*others, f"{MAC.upper()} 10.0.0.5 fd00::5"))
    assert (binding.problem, binding.mac, binding.cidrs) == (None, MAC, ("10.0.0.5/24", "fd00::5/64"))


def test_a_load_balancers_localport_is_not_the_metadata_port():
    assert read_row(row(f"{MAC} 10.0.0.3", kind="localport", device_id="ovn-lb-hm-1")) is None


def test_the_next_hop_is_the_localports_address_in_the_guests_subnet():
    localport = read_row(row(f"{MAC} 10.0.2.2 fd00::2 10.0.0.2", kind="localport", device_id="ovnmeta-n"))
    assert localport.next_hops(("10.0.2.9/24", "10.0.1.9/24", "fd00::9/64")) == ("10.0.2.2",)


@given(mutations_of(f"{MAC} 10.0.0.5 fd00::5"), mutations_of("10.0.0.5/24 fd00::5/64"), mutations_of("project"))
def test_a_mangled_row_is_refused_or_holds_only_plain_text(entry, cidrs, project):
    binding = read_row(row(entry, cidrs=cidrs, project_id=project))
    words = [binding.project_id, *filter(None, [binding.mac]), *binding.claimed_macs, *binding.cidrs]
    assert binding.problem or all(word.isascii() and word and not set(word) & set(" ,;|%\n") for word in words)
    localport = read_row(row(entry, kind="localport", device_id="ovnmeta-n"))
    assert localport is None or len(localport.mac) == 17


@given(st.lists(st.dictionaries(st.text() | st.just('}"\\{é'), json_values, max_size=3), max_size=4), st.integers(1, 9))
def test_a_stream_splits_into_its_messages_wherever_reads_end(messages, size):
    encoded = [json.dumps(message, ensure_ascii=False).encode() for message in messages]
    stream, splitter, found = b"".join(encoded), Splitter(), []
    for start in range(0, len(stream), size):
        splitter.feed(stream[start : start + size])
        while splitter.has_object():
            found.append(splitter.take())
    assert found == encoded
