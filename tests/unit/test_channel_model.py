import codecs
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorstep.agent.plan.haproxy.syntax import literal
from doorstep.agent.sources.channels_file import ChannelsFile
from doorstep.common.config.channels_file import MAX_BYTES, parse_channels_file
from doorstep.common.contracts import records
from doorstep.common.errors import InputError
from doorstep.common.model.channel_parser import parse_channel
from doorstep.common.model.channels import Endpoint, Part
from lab.deployment import channels_toml
from tests.unit.strategies import json_values, mutations_of

NETWORK = "0b9f2c1e-7a44-4d0e-9c35-5e1f6a2b8d70"
FILE = f"""
[channels.licence]
protocol = "tcp"
port = 1688
backends = ["192.0.2.7:1688", "[2001:db8::7]:1688", "kms.example:1688"]
networks = ["{NETWORK}"]
proxy_protocol = true

[channels.monitoring]
protocol = "http"
port = 8082
backends = ["192.0.2.8:9091"]
networks = ["*"]
headers = {{ X-Scope-OrgID = "org-{{project_id}}" }}
"""
HTTP = {"protocol": "http", "port": 81, "backends": ["192.0.2.1:80"]}


def test_a_file_is_read():
    licence, monitoring = parse_channels_file(FILE.encode())
    assert licence.backends == tuple(Endpoint(host, 1688) for host in ("192.0.2.7", "2001:db8::7", "kms.example"))
    assert [backend.is_name for backend in licence.backends] == [False, False, True]
    assert (licence.networks, licence.projects) == ({NETWORK}, set())
    assert monitoring.networks == {"*"}
    assert monitoring.headers == (("X-Scope-OrgID", (Part("text", "org-"), Part("placeholder", "project_id"))),)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.replace(NETWORK, f" {NETWORK.upper()} ").replace('"tcp"', '"TCP "').replace("port =", "  Port =").encode(),
        FILE.replace("1688\n", '"1688"\n').replace("[channels.", "[Channels.").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(saved):
    assert parse_channels_file(saved) == parse_channels_file(FILE.encode())


def test_utf_16_is_refused_by_name_but_a_stored_copy_still_opens(directory):
    with pytest.raises(InputError, match="save the file as UTF-8"):
        parse_channels_file(FILE.encode("utf-16"))
    directory.write("channels.v1.toml", FILE.encode("utf-16"))
    assert ChannelsFile(directory).channels == parse_channels_file(FILE.encode())


def test_a_channel_is_closed_by_default():
    assert parse_channel("a", HTTP).networks == parse_channel("a", HTTP).projects == set()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"port": 80}, "'port': TCP port 80 is reserved"),
        ({"port": True}, "'port': must be a whole number"),
        ({"backend": []}, "did you mean 'backends'"),
        ({"backends": ["2001:db8::1:80"]}, "needs brackets"),
        ({"backends": ["0.0.0.0:80"]}, "not an address that a server can have"),
        ({"backends": ["a b:80"]}, "neither an IP address nor a DNS name"),
        ({"backends": ["192.0.2.300:80"]}, "neither an IP address nor a DNS name"),
        ({"proxy_protocol": True}, "applies to tcp and udp"),
        ({"headers": {"X": "{projet_id}"}}, "did you mean 'project_id'"),
        ({"headers": {"X": "a\r\nY: b"}}, "printable ASCII"),
        ({"headers": {"X": "{secret:../shadow}"}}, "secrets_dir"),
        ({"headers": {"Content_Length": "1"}}, "set by Doorstep"),
        ({"headers": {"X-A": "1", "x_a": "2"}}, "twice"),
        ({"tls": True}, "'tls_server_name': is required"),
        ({"tls_ca": "ca"}, "needs tls = true"),
    ],
)
def test_a_wrong_key_is_named_with_its_cause(change, words):
    with pytest.raises(InputError, match="channel 'web', key ") as refusal:
        parse_channel("web", {**HTTP, **change})
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("one", "other", "wanted"),
    [
        ({"networks": ["a"]}, {"networks": ["b"]}, None),
        ({"networks": ["a", "b"]}, {"networks": ["b"]}, "TCP port 443"),
        ({}, {"networks": [], "projects": ["p"]}, "TCP port 443"),
        ({"names": ["a.example"]}, {"names": ["*.example"]}, None),
        ({"names": ["a.example"]}, {}, None),
        ({"names": ["a.example"]}, {"names": ["A.example."]}, "the name a.example on TCP port 443"),
        ({"names": ["a.example"]}, {"names": ["b.example"], "protocol": "http"}, "TCP port 443"),
        ({"port": 400, "last_port": 443}, {}, "TCP port 443"),
        ({"protocol": "dns", "port": 53}, {"port": 53}, "TCP port 53"),
    ],
)
def test_channels_clash_only_where_one_guest_could_not_tell_them_apart(one, other, wanted):
    usual = {"protocol": "tcp", "port": 443, "backends": ["192.0.2.1:1"], "networks": ["*"]}
    with pytest.raises(InputError, match=f"{wanted} is taken") if wanted else contextlib.nullcontext():
        parse_channels_file(channels_toml({"one": usual | one, "other": usual | other}).encode())


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *(({"names": [each]}, "not a DNS name") for each in ("169.254.169.254", "*", "a.*.b", "a b", "a..", "*.254")),
        ({"names": ["a"], "protocol": "tcp", "port": 80}, "reserved for metadata"),
        ({"protocol": "tcp", "port": 79, "last_port": 81}, "reserved for metadata"),
        ({"protocol": "tcp", "last_port": 543}, "99 above"),
        ({"protocol": "tcp", "last_port": 444, "backends": ["a:65535"]}, "past 65535"),
        ({"protocol": "tcp", "names": ["a"], "tls": True}, "TLS whole"),
        *(
            ({"allow": [each]}, "a plain path")
            for each in ("/x", "GET x", "GET /a/../b", "GET /a b", "GET /%2e", "GET //")
        ),
        ({"allow": ["GET /{secret:key}"]}, "only the placeholders"),
        ({"allow": []}, "must not be empty"),
        ({"announce": True}, "is for dns"),
        ({"protocol": "dns"}, "must be 53"),
        ({"protocol": "tcp", "tls_alpn": ["h2"]}, "needs tls"),
        ({"balance": "random"}, "instance, first or connection"),
    ],
)
def test_a_wrong_name_range_or_entry_is_refused_with_its_cause(keys, words):
    with pytest.raises(InputError, match=words):
        parse_channels_file(
            channels_toml({"one": {"protocol": "http", "port": 443, "backends": ["a:1"], **keys}}).encode()
        )


def test_tcp_and_udp_may_share_a_port_but_http_and_tcp_may_not():
    shared = FILE.replace("8082", "1688")
    with pytest.raises(InputError, match="TCP port 1688 is taken by channel"):
        parse_channels_file(shared.encode())
    assert len(parse_channels_file(shared.replace('"tcp"', '"udp"').encode())) == 2


@pytest.mark.parametrize(
    "data", [b"#" * (MAX_BYTES + 1), b"a = " + b"[" * 100_000, b"channels.a.port = " + b"9" * 9000]
)
def test_outsized_input_is_refused(data):
    with pytest.raises(InputError):
        parse_channels_file(data)


@given(mutations_of(FILE))
def test_a_mangled_file_is_read_or_refused_in_one_line(content):
    try:
        assert all(channel.backends for channel in parse_channels_file(content.encode(errors="replace")))
    except InputError as error:
        assert "\n" not in str(error)


@given(st.sampled_from([*HTTP, "headers", "networks", "tls", "signing_key", "health_check_path", "name"]), json_values)
def test_one_bad_api_channel_leaves_the_others(key, value):
    record = records.encode_channels({"good": {"name": "good", **HTTP}, "odd": {"name": "odd", **HTTP, key: value}})
    channels, refused = records.decode_channels(record)
    assert "good" in channels
    assert ("odd" in channels) != ("odd" in refused)


@given(st.binary(min_size=1))
def test_any_text_reaches_haproxy_as_one_inert_word(data):
    word = literal(data)
    assert not set(word) & set(" \t\r\n#'\"${}[]") and "%" not in word.replace("%%", "")
    assert word.replace("%%", "%").encode().decode("unicode_escape").encode("latin-1") == data


FACTS = records.PortFacts(
    "port", "project", NETWORK, "fa:16:3e:00:00:01", ("10.0.0.5/24",), subports=(records.SubportFacts("sub", 7),)
)


def test_facts_of_format_1_are_read():
    stored = (
        '{"version":1,"port_id":"port","project_id":"project","mac":"FA:16:3E:00:00:01","cidrs":["10.0.0.5/24"],'
        f'"network_id":"{NETWORK}","subports":[{{"port_id":"sub","vlan":7}}],"from_a_later_release":true}}'
    )
    assert records.decode_facts(stored) == records.decode_facts(records.encode_facts(FACTS)) == FACTS


@given(st.sampled_from(records.PortFacts.__slots__), json_values)
def test_facts_are_refused_or_hold_only_plain_text(key, value):
    with contextlib.suppress(InputError):
        facts = records.decode_facts(records.encode({**records.decode(records.encode_facts(FACTS), ""), key: value}))
        words = [facts.port_id, facts.project_id, facts.network_id, facts.mac, *facts.cidrs, *facts.unused_gateways]
        assert not set("".join(words)) & set(" ,;|%\n\"'")
