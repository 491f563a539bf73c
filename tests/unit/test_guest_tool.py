"""doorstep-guest without a VM. Every run is given --url, with a server on loopback."""

import ast
import contextlib
import http.server
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorstep.guest import dhcp, interfaces, join, networkd, service, tool
from doorstep.guest.documents import parse_trunks
from doorstep.guest.placement import place, vlan_name
from doorstep.guest.system import Failure

MAC = "fa:16:3e:00:00:01"
SUBPORT = {
    "port_id": "sub",
    "mac_address": "FA:16:3E:00:00:02",
    "segmentation_type": "vlan",
    "segmentation_id": 100,
    "network_id": None,
    "cidrs": ["10.1.0.5/24"],
    "mtu": 1400,
}
CHANNELS = {"channels": [{"name": "licence", "protocol": "tcp", "port": 1688, "description": "a\x1b[2Jb"}]}
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def document(*subports):
    return {"trunks": [{"mac_address": MAC, "port_id": "parent", "trunk_details": {"sub_ports": list(subports)}}]}


def link(name, kind="", **changes):
    blank = interfaces.Interface(2, name, kind, MAC, None, 1500, True, None, None, None, None, [])
    return blank._replace(**changes)


@contextlib.contextmanager
def serving(*answers):
    """Gives each (status, body) once, and then the last for ever."""
    queue = list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = queue.pop(0) if len(queue) > 1 else queue[0]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_file_needs_only_python_36_and_its_standard_library():
    source = join.single_file()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 6))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[0] for name in imported} <= sys.stdlib_module_names - {
        "__future__",
        "dataclasses",
    }
    assert source.isascii()


def test_the_joined_file_holds_every_module_and_runs_alone(tmp_path):
    assert {path.stem for path in Path(tool.__file__).parent.glob("*.py")} == {"__init__", *join.MODULES.split()}
    program = tmp_path / "doorstep-guest"
    program.write_text(join.single_file())
    # This finds a name that the joining lost, even on a path that no test takes.
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", program], check=True)
    with serving((200, CHANNELS)) as url:
        assert b"licence" in subprocess.check_output([sys.executable, "-IS", program, "channels", "--url", url])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("def run(): pass", "def run(): pass", "a and b both define run"),
        ("class Lease: pass", "Lease: int = 1", "a and b both define Lease"),
        ("OFFER, ACK = 2, 5", "ACK = 5", "a and b both define ACK"),
        ("from typing import (\n    Any,\n    Set,\n)", "Set = set", "the imports and b both define Set"),
    ],
)
def test_two_modules_may_not_define_one_name(first, second, message):
    sources = {"a": f'"""A."""\n{first}\n', "b": f'"""B."""\n{second}\n'}
    assert all(join.join_modules({name: source}) for name, source in sources.items())
    with pytest.raises(Failure, match=message):
        join.join_modules(sources)


def test_channels_retries_ignores_proxies_and_prints_no_control_codes(capsys, monkeypatch):
    with serving((200, {"channels": []})) as proxy, serving((503, b""), (200, CHANNELS)) as url:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert tool.main(["channels", "--url", url]) == 0
    assert capsys.readouterr().out == "NAME     PROTOCOL  PORT  DESCRIPTION\nlicence  tcp       1688  a?[2Jb\n"


def test_show(capsys, monkeypatch):
    links = [link("eth0"), link("eth0.100", "vlan", parent="eth0", vlan=100)]
    monkeypatch.setattr(tool, "read_interfaces", lambda: links)
    with serving((200, document(SUBPORT))) as url:
        assert tool.main(["show", "--url", url]) == 0
        row = capsys.readouterr().out.splitlines()[2]
        assert row.split() == ["100", "eth0.100", "fa:16:3e:00:00:02", "1400", "10.1.0.5/24", "sub"]
        assert tool.main(["show", "--json", "--url", url]) == 0
        assert json.loads(capsys.readouterr().out) == document(SUBPORT)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, b"", "HTTP 404; does this cloud run Doorstep?"),
        (302, b"", "HTTP 302"),
        (200, b'{"trunks": [', "not complete JSON"),
        (200, {}, "trunks is None"),
        (200, document(SUBPORT, SUBPORT), "one VLAN twice"),
        (200, document(SUBPORT | {"segmentation_id": 4095}), "segmentation_id is 4095"),
        (200, document(SUBPORT | {"segmentation_id": True}), "segmentation_id is True"),
        (200, document(SUBPORT | {"cidrs": ["10.0.0.1/24\nlink del eth0"]}), "an entry of cidrs"),
        (200, document(SUBPORT | {"port_id": "a b"}), "port_id is 'a b'"),
    ],
)
def test_a_bad_answer_is_one_line_and_no_plan(capsys, status, body, message):
    with serving((status, body)) as url:
        assert tool.main(["apply", "--dry-run", "--timeout", "0", "--url", url]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_an_unreachable_service_is_named(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert tool.main(["channels", "--timeout", "0", "--url", url]) == 1
    assert "127.0.0.1: Connection refused" in capsys.readouterr().err


def test_links_are_read_from_old_and_new_iproute2():
    head = f"<BROADCAST,UP> mtu 1450 qdisc fq {{}}state UP \\    link/ether {MAC} brd ff:ff:ff:ff:ff:ff "
    lines = [
        "1: lo: <LOOPBACK,UP> mtu 65536 qdisc noqueue \\    link/loopback 00:00:00:00:00:00",
        f"2: ens3: {head.format('')}promiscuity 0 \\    altname enp0s3",
        f"3: ens4: {head.format('master br0 ')}promiscuity 1 \\    bridge_slave state forwarding",
        f"4: a@ens3: {head.format('')}\\    vlan id 7 <REORDER_HDR> \\    alias doorstep-guest:1:parent",
        f"5: b@ens3: {head.format('')}\\    vlan protocol 802.1Q id 8 <REORDER_HDR> \\    alias a master b",
        f"6: c@ens3: {head.format('')}\\    vlan protocol 802.1ad id 9 <REORDER_HDR>",
    ]
    links = interfaces.parse_interfaces("\n".join(lines), "4: a    inet 10.0.0.5/24 brd 10.0.0.255 scope global a\n")
    assert [(x.name, x.kind, x.master, x.parent, x.vlan, x.made_for, x.cidrs) for x in links] == [
        ("ens3", "", None, None, None, None, []),
        ("ens4", "", "br0", None, None, None, []),
        ("a", "vlan", None, "ens3", 7, "parent", ["10.0.0.5/24"]),
        ("b", "vlan", None, "ens3", 8, None, []),
        ("c", "vlan", None, "ens3", None, None, []),
    ]


def test_the_service_is_never_sought_in_a_container_or_on_a_vlan():
    local = ["fe80::1/64"]
    links = [link("eth0", master="br0"), link("br0", "bridge", cidrs=local)]
    links += [link("cali1", "veth", cidrs=local), link("eth0.5", "vlan", vlan=5, cidrs=local)]
    assert [x.interface and x.interface.name for x in service.metadata_endpoints(links)] == [None, "br0"]


def test_a_subport_without_its_vlan_id_removes_nothing():
    links = [link("eth0"), link("eth0.100", "vlan", parent="eth0", vlan=100, made_for="parent")]
    placement = place(parse_trunks(document(SUBPORT | {"segmentation_id": None})), links, {})
    assert placement == ([], [], ["subport sub skipped: it has no VLAN ID"])
    assert place(parse_trunks(document()), links, {}).unwanted == links[1:]


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ("Name=e*", True),
        ("Name=lo\nName = wl* ens3.*", True),
        ("Name=!lo", True),
        (f"MACAddress={MAC}", True),
        ("Name=ens3", False),
        (f"PermanentMACAddress={MAC}", False),
        (f"MACAddress={MAC}\nType=!vlan bond bridge", False),
        ("Type=wlan", False),
        ("Name=e*\nKind=!*", False),
    ],
)
def test_networkd_is_reloaded_only_for_a_file_that_might_take_the_vlan(match, expected):
    assert networkd.might_match_vlan(f"[Match]\n{match}\n\n[Link]\nName=*\n", ["ens3.100"]) is expected


@quick
@given(st.from_regex(r"[a-z][a-z0-9]{0,14}", fullmatch=True), st.integers(1, 4094))
def test_names_fit_and_avoid_those_in_use(parent, vlan):
    taken = set()
    for _ in range(3):
        name = vlan_name(parent, vlan, taken)
        assert len(name) <= 15 and name.endswith(f".{vlan}") and name not in taken
        taken.add(name)


@quick
@given(st.binary(max_size=40))
def test_any_dhcp_options_can_be_read(options):
    request = dhcp.dhcp_packet(bytes(6), b"abcd", {})
    assert dhcp.parse_dhcp_reply(request, b"abcd") == (b"", {})
    address, parsed = dhcp.parse_dhcp_reply(request[:28] + b"\x02" + request[29:268] + options, b"abcd")
    assert address == bytes(4) and all(value in options for value in parsed.values())
