import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorstep.common.errors import InputError
from doorstep.responder import instances

ID = "6f1c2a9e-0b7d-4c35-9a41-2d8e5f7b3c10"
KEY = "ssh-ed25519 AAAAC3Nza deploy"
SETTINGS = f"""name = "Web één"
hostname = "web1.example"
availability_zone = "rack-4"
public_keys = {{ deploy = "{KEY}" }}

[meta]
role = "web"
"doorstep:trunk_links" = true
"""
META_DATA = "/openstack/latest/meta_data.json"


def make(root, files=None, name=ID):
    (root / name).mkdir(exist_ok=True)
    for file, content in ({"instance.toml": SETTINGS} if files is None else files).items():
        (root / name / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def ask(root, path, **changes):
    caller = {"instance_id": ID, "project_id": "p1", "guest_address": "10.0.0.5"} | changes
    return instances.answer(root, path=path, **caller)


def body(root, path, **changes):
    status, _, content = ask(root, path, **changes)
    assert status == 200, path
    return content


def meta_data(root):
    document = json.loads(body(root, META_DATA))
    del document["random_seed"]
    return document


EXPECTED = {
    "uuid": ID,
    "name": "Web één",
    "hostname": "web1.example",
    "project_id": "p1",
    "availability_zone": "rack-4",
    "launch_index": 0,
    "meta": {"role": "web", "doorstep:trunk_links": "true"},
    "public_keys": {"deploy": KEY},
    "keys": [{"name": "deploy", "type": "ssh", "data": KEY}],
    "devices": [],
}


@pytest.mark.parametrize(
    "saved",
    [
        SETTINGS.encode(),
        SETTINGS.encode("utf-8-sig"),
        SETTINGS.replace("\n", "\r\n").encode(),
        SETTINGS.replace("availability_zone", "  Availability-Zone").replace("[meta]", "[META] ").encode(),
        SETTINGS.replace('"web1.example"', '" web1.example "').replace(KEY, KEY + "\\n").encode(),
    ],
    ids=["plain", "bom", "crlf", "case", "spaces"],
)
def test_settings_as_people_save_them(tmp_path, saved):
    assert meta_data(make(tmp_path, {"instance.toml": saved})) == EXPECTED
    assert instances.check(tmp_path) == []


def test_names_of_folders_and_files_may_differ_in_case(tmp_path):
    make(tmp_path, {"Instance.TOML": SETTINGS, "User-Data": "x"}, name=ID.upper())
    assert meta_data(tmp_path) == EXPECTED
    assert body(tmp_path, "/latest/user-data") == b"x"
    assert instances.check(tmp_path) == []


def test_an_empty_file_is_enough(tmp_path):
    make(tmp_path, {"instance.toml": ""})
    assert meta_data(tmp_path)["hostname"] == ID
    assert body(tmp_path, "/openstack/latest/network_data.json") == b"{}"
    assert ask(tmp_path, "/openstack/latest/user_data")[0] == ask(tmp_path, "/latest/user-data")[0] == 404


def test_the_hostname_follows_the_name(tmp_path):
    assert meta_data(make(tmp_path, {"instance.toml": 'name = "My Web #1"'}))["hostname"] == "my-web-1"


@pytest.mark.parametrize("written", [f'["{KEY}", "{KEY}2"]', f'"""\n{KEY}\n\n{KEY}2\n"""'])
def test_keys_without_names(tmp_path, written):
    make(tmp_path, {"instance.toml": f"public_keys = {written}"})
    assert body(tmp_path, "/latest/meta-data/public-keys") == b"0=key0\n1=key1"
    assert body(tmp_path, "/latest/meta-data/public-keys/1/openssh-key").decode() == KEY + "2"


def test_every_listed_path_is_served(tmp_path):
    user_data = gzip.compress(b"#cloud-config\r\n")
    make(tmp_path, {"instance.toml": SETTINGS, "user_data": user_data, "vendor_data.json": '\ufeff{"a": 1}'})
    for version in body(tmp_path, "/openstack").decode().split("\n"):
        names = body(tmp_path, f"/openstack/{version}").decode().split("\n")
        files = {name: body(tmp_path, f"/openstack/{version}/{name}") for name in names}
        assert (files["user_data"], files["vendor_data.json"]) == (user_data, b'{"a": 1}')
    for version in body(tmp_path, "/").decode().split("\n"):
        assert body(tmp_path, f"/ec2/{version}/user-data") == user_data
        names = body(tmp_path, f"/{version}/meta-data").decode().split("\n")
        values = {name: body(tmp_path, f"/{version}/meta-data/{name}") for name in names}
        assert values["instance-id"].startswith(b"i-")
        assert (values["local-ipv4"], values["public-keys/"]) == (b"10.0.0.5", b"0=deploy")
        assert values["placement/"] == b"availability-zone"


def test_each_answer_has_a_fresh_seed(tmp_path):
    assert body(make(tmp_path), META_DATA) != body(tmp_path, META_DATA)


def test_local_ipv4_is_never_an_ipv6_address(tmp_path):
    assert body(make(tmp_path), "/latest/meta-data/local-ipv4", guest_address="fd00::5") == b""


@pytest.mark.parametrize(
    "path",
    ["/2021-03-23/meta-data", "/openstack/1999", "/openstack/latest/instance.toml", META_DATA + "/x", "/x"],
)
def test_unknown_paths(tmp_path, path):
    assert ask(make(tmp_path), path)[0] == 404


def test_a_project_in_the_file_must_match(tmp_path):
    make(tmp_path, {"instance.toml": 'project_id = "p1"', "user_data": "x"})
    assert body(tmp_path, "/latest/user-data") == b"x"
    assert ask(tmp_path, "/latest/user-data", project_id="p2")[0] == 404


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"instance.toml": 'hostnme = "a"'}, "instance.toml: unknown key 'hostnme'; did you mean 'hostname'"),
        ({"instance.toml": "hostname = web"}, r"instance.toml: not valid TOML: .*line 1"),
        ({"instance.toml": 'name =\xa0"a"'}, "NO-BREAK SPACE"),
        ({"instance.toml": "hostname = 5"}, "hostname must be a string"),
        ({"instance.toml": 'hostname = "a b"'}, "hostname 'a b' must be"),
        ({"instance.toml": 'name = "a"\nName = "b"'}, "name is set twice"),
        ({"instance.toml": b'\nname = "\xe9"'}, "line 2 is not UTF-8"),
        ({"instance.toml": 'public_keys = "~/.ssh/id.pub"'}, "public_keys: key0 must be one line"),
        ({"instance.toml": 'public_keys = "-----BEGIN PRIVATE KEY-----"'}, "is a private key"),
        ({"instance.toml": "[meta]\nversion = 1.10"}, "meta: 'version' must be a string"),
        ({"instance.toml": '[meta]\nproject_id = "p2"'}, "meta: project_id .* move it above"),
        ({"instance.toml": '[public_keys]\nname = "a b"'}, "public_keys: name .* move it above"),
        ({"instance.toml": "#" * 65537}, "instance.toml: is larger than the limit of 64 KiB"),
        ({"user_data": bytes(2**20 + 1)}, "user_data: is larger than the limit of 1024 KiB"),
        ({"user_data": "a", "user-data": "b"}, "has both 'user-data' and 'user_data'"),
        ({"vendor_data.json": "{secret"}, "vendor_data.json: is not JSON: .*line 1"),
        ({"network_data.json": '{"links": [{"id": "a"}]}'}, r"links\[0\] needs a string 'type'"),
    ],
)
def test_a_wrong_file_withholds_the_whole_instance_and_is_named(tmp_path, files, message):
    make(tmp_path, {"instance.toml": ""} | files)
    with pytest.raises(InputError, match=message) as caught:
        ask(tmp_path, "/openstack")
    assert instances.check(tmp_path) == [str(caught.value)]
    assert "secret" not in str(caught.value)


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(InputError, match=f"{ID}: no such folder"):
        ask(tmp_path, "/openstack")
    with pytest.raises(InputError, match=r"instance\.toml: no such file"):
        ask(make(tmp_path, {}), "/openstack")
    assert instances.check(tmp_path / "absent") == [f"{tmp_path}/absent: No such file or directory"]


@pytest.mark.parametrize("create", [os.mkfifo, os.mkdir, lambda path: os.symlink("nowhere", path)])
def test_user_data_that_is_no_file_is_an_error(tmp_path, create):
    create(make(tmp_path) / ID / "user_data")
    with pytest.raises(InputError, match="user_data: "):
        ask(tmp_path, "/openstack")


@pytest.mark.parametrize("instance_id", ["..", f"../{ID}", "", "/etc"])
def test_an_instance_id_is_never_a_path(tmp_path, instance_id):
    with pytest.raises(InputError, match="instance ID"):
        ask(make(tmp_path) / ID, "/openstack", instance_id=instance_id)


def test_check_reports_what_guests_would_silently_miss(tmp_path):
    make(tmp_path, {"instance.toml": "", "user_data.txt": "x", "instance.toml~": "", "notes.md": ""}, "a")
    make(tmp_path, {"instance.toml": "", "user_data": "\ufeff#cloud-config"}, "b")
    make(tmp_path, {}, ".draft")
    (tmp_path / "instance.toml").touch()
    misnamed, marked, misplaced = instances.check(tmp_path)
    assert "'user_data.txt' is not served; did you mean 'user_data'?" in misnamed
    assert "byte order mark" in marked
    assert "belongs in a folder" in misplaced


values = st.recursive(
    st.sampled_from(["1", "true", "1.5", "2020-01-01"]) | st.text(max_size=8).map(json.dumps),
    lambda inner: inner.map("[{}]".format) | inner.map("{{a = {}}}".format),
    max_leaves=3,
)
keys = st.sampled_from(["hostname", "name", "public_keys", "meta", "availability_zone", "project_id"])
files = st.binary(max_size=30) | st.builds("{} = {}".format, keys, values)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(content=files, path=st.sampled_from([META_DATA, "/latest/meta-data"]) | st.text(max_size=12))
def test_any_file_gives_an_answer_or_one_line_that_check_also_gives(tmp_path_factory, content, path):
    root = make(tmp_path_factory.mktemp("root"), {"instance.toml": content})
    try:
        status, problems = ask(root, path)[0], []
    except InputError as error:
        status, problems = 503, [str(error)]
    assert status in (200, 404, 503)
    assert instances.check(root) == problems
    assert "\n" not in "".join(problems)
