"""The guards and session tokens, as pure functions."""

import posixpath
from dataclasses import replace
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorstep.common.contracts.guards import AUDITED, Setting
from doorstep.common.contracts.issuance import GUEST_PATH
from doorstep.common.model.policy import TOKENS, USER_DATA, Policy
from doorstep.responder import tokens
from doorstep.responder.guards import TOKEN_PATH, Request, judge
from tests.unit.support import a_port, planned

META, SECRET, OWN = "/openstack/latest/meta_data.json", "/openstack/latest/user_data", "/doorstep/v1/channels"
VIA, FORWARDED = frozenset({"via"}), frozenset({"x-forwarded-for"})
POLICIES = st.builds(
    Policy,
    enabled=st.booleans(),
    refuse_proxied=st.booleans(),
    hop_limit=st.integers(0, 3),
    tokens=st.sampled_from(TOKENS),
    user_data=st.sampled_from(USER_DATA),
)
REQUESTS = st.builds(
    Request,
    path=st.sampled_from((META, SECRET, OWN, TOKEN_PATH, GUEST_PATH)) | st.text(),
    host=st.sampled_from(("", "169.254.169.254", "example.org")) | st.text(),
    proxy_headers=st.sampled_from((frozenset(), VIA, FORWARDED)),
    token=st.sampled_from(("", "1.A", "404 Not Found")),
    has_valid_token=st.booleans(),
    is_booting=st.booleans(),
    hops=st.integers(0, 3),
)
TURNS_ON = {
    Setting.REFUSE_PROXIED: {"refuse_proxied": True},
    Setting.TOKENS_REQUIRED: {"tokens": "required"},
    Setting.TOKENS_AFTER_BOOT: {"tokens": "after_boot"},
    Setting.USER_DATA_BOOT: {"user_data": "boot"},
    Setting.HOP_LIMIT: {"hop_limit": 1},
}


@pytest.mark.parametrize(
    ("policy", "asked", "refuser"),
    [
        ({}, Request(SECRET, "example.org", VIA, is_booting=False), None),
        ({}, Request(META, token="1.A"), "tokens"),
        ({}, Request(META, token="404 Not Found"), None),
        ({}, Request(TOKEN_PATH, proxy_headers=FORWARDED), "refuse_proxied"),
        ({}, Request(TOKEN_PATH, proxy_headers=VIA, token="1.A"), None),
        ({}, Request(GUEST_PATH + "/", "example.org"), "refuse_proxied"),
        *(({"enabled": False}, Request(path), "enabled") for path in (META, GUEST_PATH, TOKEN_PATH, "//doorstep/v1")),
        ({"enabled": False}, Request(OWN), None),
        ({"enabled": False, "tokens": "required"}, Request("//latest/api//token/"), None),
        ({"enabled": False, "tokens": "required"}, Request(META), "enabled"),
        ({"refuse_proxied": True}, Request(META, "[FE80:0::A9FE:A9FE%25ens3.7]:80"), None),
        ({"refuse_proxied": True}, Request(META, "Metadata.Internal.:80"), None),
        ({"refuse_proxied": True}, Request(META, "169.254.169.254.example.org"), "refuse_proxied"),
        ({"tokens": "after_boot"}, Request(META), None),
        ({"tokens": "after_boot"}, Request(OWN, is_booting=False), "tokens"),
        ({"user_data": "boot"}, Request("/latest/user-data", is_booting=False), "user_data"),
        ({"user_data": "boot"}, Request("/openstack/latest/password", is_booting=False), None),
    ],
)
def test_which_guard_refuses(policy, asked, refuser):
    assert judge(asked, Policy(**policy), {"metadata.internal"}).refused_by == refuser


@given(REQUESTS, POLICIES)
def test_a_policy_refuses_all_that_the_default_refuses(asked, policy):
    assert judge(asked, policy, ()).refused_by or not judge(asked, Policy(), ()).refused_by


@given(REQUESTS, st.sampled_from(AUDITED))
def test_an_audit_names_just_the_settings_that_would_stop_a_request(asked, setting):
    before, after = judge(asked, Policy(), ()), judge(asked, replace(Policy(), **TURNS_ON[setting]), ())
    assert before.refused_by or (setting in before.would_stop) == bool(after.refused_by)


@given(st.data())
def test_user_data_is_a_secret_however_its_path_is_spelled(data):
    def spelled(letter):
        forms = (
            ("/", "//", "/./", "/x/../", "%2f")
            if letter == "/"
            else (letter, f"%{ord(letter):X}", f"%25{ord(letter):x}")
        )
        return data.draw(st.sampled_from(forms))

    path = "/" + "".join(map(spelled, SECRET[1:]))
    assert posixpath.normpath(unquote(unquote(path))) == SECRET
    assert judge(Request(path), Policy(hop_limit=1), ()).hop_limit == 1
    assert judge(Request(path, is_booting=False), Policy(user_data="boot"), ()).refused_by == "user_data"


@given(st.integers(1, tokens.MAX_SECONDS), st.integers(0, 77), st.characters())
def test_a_token_lasts_its_time_and_no_changed_one_is_taken(seconds, place, letter):
    token = tokens.issue("a" * 32, seconds, 2e9)
    assert tokens.seconds_left(token, ["b" * 32, "a" * 32], 2e9) == seconds
    assert tokens.seconds_left(token, ["a" * 32], 2e9 + seconds) is tokens.seconds_left(token, ["b" * 32], 2e9) is None
    changed = token[:place] + letter + token[place + 1 :]
    assert changed == token or tokens.seconds_left(changed, ["a" * 32], 2e9) is None


def test_a_token_that_release_0_2_issued_is_taken():
    """HAProxy made this one, for the same instance and shared secret."""
    token = "1798577407821.1E1D38991EA85D5AF099E0EFA39AD0B574489B650715FBADB61856F29D10A959"
    keys = planned(a_port())[0].ports["port0"].entry.token_keys
    assert tokens.seconds_left(token, keys, int(token.partition(".")[0]) / 1000 - 60.5) == 60
