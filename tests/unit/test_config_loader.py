import codecs
from pathlib import Path

import pytest
from hypothesis import given

from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.settings import Rate
from doorstep.common.errors import InputError
from doorstep.common.model.channels import Endpoint
from tests.unit.strategies import mutations_of

STOCK = """[DEFAULT]
# As a deployment tool writes it.
debug = False
state_path = /var/lib/neutron
nova_metadata_host = 2001:db8::5
nova_metadata_port = 18775
nova_metadata_protocol = https
metadata_proxy_shared_secret = s3cr$$t#1
auth_ca_cert =
metadata_workers = 4
metadata_proxy_socket = $state_path/metadata_proxy

[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf

[ovs]
ovsdb_connection = tcp:127.0.0.1:6640

[ovn]
ovn_sb_connection = ssl:192.0.2.1:6642,ssl:[2001:db8::2]:6642

[metadata_haproxy]
timeout_server = 90

[metadata_rate_limiting]
rate_limit_enabled = true
burst_window_duration = 2
"""


def load(folder, *contents):
    paths = [folder / f"{number}.ini" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
    return ConfigSource(paths).load()


def test_a_stock_file_works_unchanged(tmp_path):
    settings = load(tmp_path, STOCK)
    assert settings.nova.endpoints == (Endpoint("2001:db8::5", 18775),)
    assert (settings.nova.secret, settings.nova.tls, settings.nova.ca_file) == ("s3cr$t#1", True, None)
    assert settings.southbound.remotes == ("ssl:192.0.2.1:6642", "ssl:[2001:db8::2]:6642")
    assert (settings.ovsdb, settings.state_path) == ("tcp:127.0.0.1:6640", Path("/var/lib/neutron"))
    assert (settings.timeouts.server, settings.timeouts.client) == (90, 32)
    assert settings.limits.rates == (Rate(100, 1), Rate(10, 10), Rate(10, 2))
    assert "s3cr" not in repr(settings)


def test_a_file_as_people_save_it_reads_the_same(tmp_path):
    untidy = STOCK.replace("nova_metadata_port", "  Nova_Metadata_Port").replace("[ovn]", " [ OVN ] ")
    saved = codecs.BOM_UTF8 + untidy.replace("https", "HTTPS  ").replace("\n", "\r\n").encode()
    assert load(tmp_path, saved) == load(tmp_path, STOCK)


def test_later_files_win_and_the_metadata_path_section_is_read(tmp_path):
    settings = load(
        tmp_path, "[METADATA]\nnova_metadata_host = a.example\n", "[METADATA]\nnova_metadata_host = b.example\n"
    )
    assert settings.nova.endpoints == (Endpoint("b.example", 8775),)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[doorstep]\ndriver = ovm\n", "line 2: [doorstep] driver: must be ovn or ovs"),
        ("[doorstep]\nrequests_per_second = -1\n", "line 2: [doorstep] requests_per_second"),
        ("[doorstep]\nstate_path = /x\n", "it belongs in [DEFAULT]"),
        ("[DEFAULT]\nmetadata_proxy_shared_secret = a$hidden\n", "write $$ for a dollar"),
        ("[DEFAULT]\n\nhidden\n", "line 3: expected"),
        ("[ovn]\novn_sb_connection = 192.0.2.1:6642\n", "must be unix:PATH"),
    ],
)
def test_an_error_names_the_file_line_and_cause_but_no_secret(tmp_path, content, words):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, content)
    assert "0.ini" in str(refusal.value) and words in str(refusal.value)
    assert "hidden" not in str(refusal.value)


@given(mutations_of(STOCK))
def test_a_mangled_file_is_read_or_refused_in_one_line(tmp_path, content):
    try:
        assert load(tmp_path, content).nova.endpoints
    except InputError as error:
        assert "\n" not in str(error)
