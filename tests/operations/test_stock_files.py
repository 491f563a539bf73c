"""Options that come as deployment tools give them: in several files, by links, or in the environment.

The files have the shape of Kolla-Ansible's and OpenStack-Ansible's. The tools themselves are not run.
"""

import pytest

from lab.agent import COMMAND, SECRET, Doorstep, write_ini
from lab.clouds.ovn import OvnCloud
from lab.pki import Authority
from lab.system import run, wait_until
from lab.traffic import META_DATA
from lab.upstream import Upstream

_ACCOUNT = {"auth_type": "password", "username": "neutron", "password": "unused", "cafile": ""}
_VARIABLE = "OS_DEFAULT__METADATA_PROXY_SHARED_SECRET"


def neutron_conf(**defaults):
    return {
        "DEFAULT": {"debug": False, "use_stderr": False, "transport_url": "rabbit://a:b@bus:5672//", **defaults},
        **dict.fromkeys(("nova", "placement", "keystone_authtoken"), _ACCOUNT),
        "agent": {"root_helper": "sudo neutron-rootwrap /etc/neutron/rootwrap.conf", "report_interval": 60},
        "database": {"connection": "mysql+pymysql://a:b@db/neutron", "max_pool_size": 1},
        "oslo_messaging_notifications": {"driver": "noop", "topics": "", "transport_url": "rabbit://a:b@bus:5672//"},
        "oslo_messaging_rabbit": {"ssl": True, "ssl_ca_file": "/nowhere/ca.pem"},
    }


def listen(host, control, remote):
    host.run("ovs-appctl", "-t", control, "ovsdb-server/add-remote", remote)


@pytest.fixture
def cloud(lab):
    cloud = OvnCloud(lab)
    # Both tools reach the local database over TCP.
    listen(cloud.host, "ovsdb-server", "ptcp:6640:127.0.0.1")
    return cloud


def with_default_files(lab, host, files, *words, daemon=False):
    """Run the command with no --config-file, in a mount namespace whose /etc/doorstep links to these files."""
    etc = lab.folder(lab.unique("etc"))
    for name in ("upper/doorstep/doorstep.conf.d", "work"):
        (etc / name).mkdir(parents=True)
    for number, (name, sections) in enumerate(files.items()):
        write_ini(lab.directory / name, sections)
        (etc / f"upper/doorstep/doorstep.conf.d/{number}.conf").symlink_to(lab.directory / name)
    mount = f'mount -t overlay -o lowerdir=/etc,upperdir={etc}/upper,workdir={etc}/work overlay /etc; exec "$@"'
    command = "unshare", "--mount", "sh", "-ec", mount, "doorstep", COMMAND, *words
    return host.daemon("doorstep", *command) if daemon else host.run(*command, check=False)


def assert_serves(lab, cloud, files):
    files["own.conf"] = {"DEFAULT": {"state_path": lab.folder("state")}}
    check = with_default_files(lab, cloud.host, files, "check")
    assert check.returncode == 0, check.stderr
    with_default_files(lab, cloud.host, files, "agent", daemon=True)
    port = cloud.boot(cloud.network())
    assert port.instance_id in port.guest.wait_served(META_DATA, within=120, timeout=5).text


def test_kolla_ansibles_files(lab, cloud):
    nova, port = Upstream(lab), lab.free_port()
    listen(cloud.host, cloud.ovn.directory / "sb.ctl", f"ptcp:{port}:{lab.address}")
    agent = {
        "DEFAULT": {
            "auth_ca_cert": "",
            "nova_metadata_protocol": "http",
            "metadata_proxy_socket": "/var/lib/neutron/kolla/metadata_proxy",
            "nova_metadata_host": nova.address,
            "nova_metadata_port": nova.port,
            "metadata_proxy_shared_secret": SECRET,
            "log_file": "agent.log",
            "metadata_workers": 2,
        },
        "ovs": {"ovsdb_connection": "tcp:127.0.0.1:6640", "ovsdb_timeout": 10},
        "ovn": {
            "ovn_nb_connection": f"tcp:{lab.address}:6641",
            "ovn_sb_connection": f"tcp:{lab.address}:{port}",
            "ovn_metadata_enabled": "true",
        },
    }
    neutron = neutron_conf(state_path="/var/lib/neutron/kolla", log_dir="/var/log/kolla/neutron", bind_port=9696)
    assert_serves(lab, cloud, {"neutron.conf": neutron, "agent.ini": agent})


def test_openstack_ansibles_files_keep_southbound_tls_in_the_second(lab, cloud):
    nova, authority, ovn, port = Upstream(lab), Authority(lab), cloud.ovn, lab.free_port()
    (server, server_key), (certificate, key) = authority.issue("southbound"), authority.issue(cloud.host.chassis)
    ovn.sb_server.stop()
    ovn.sb_server.command += [f"--remote=pssl:{port}:{lab.address}", f"--ca-cert={authority.file}"]
    ovn.sb_server.command += [f"--private-key={server_key}", f"--certificate={server}"]
    ovn.sb_server.start()
    wait_until(lambda: lab.is_listening(port), "the database", 120)
    tls = {"private_key": key, "certificate": certificate, "ca_cert": authority.file}
    ml2 = {
        "ml2": {"type_drivers": "geneve,vlan,flat", "mechanism_drivers": "ovn"},
        "ovn": {
            **{f"ovn_{side}_connection": f"ssl:{lab.address}:{port}" for side in ("nb", "sb")},
            **{f"ovn_{side}_{name}": path for side in ("nb", "sb") for name, path in tls.items()},
            "ovn_native_dhcp": True,
            "ovn_metadata_enabled": True,
            "dns_servers": "",
        },
    }
    agent = {
        "DEFAULT": {
            "use_journal": "true",
            "nova_metadata_host": nova.address,
            "nova_metadata_port": nova.port,
            "metadata_proxy_shared_secret": SECRET,
            "nova_metadata_protocol": "http",
        },
        "ovs": {"ovsdb_connection": "tcp:127.0.0.1:6640", "ovsdb_connection_timeout": 180},
    }
    assert_serves(lab, cloud, {"neutron.conf": neutron_conf(use_journal=True), "ml2.ini": ml2, "agent.ini": agent})

    cloud.host.vsctl("set", "Open_vSwitch", ".", f'external_ids:ovn-remote="ssl:{lab.address}:{port}"')
    alone = with_default_files(lab, cloud.host, {"alone.ini": agent}, "check")
    assert (alone.returncode, "ovn_sb_private_key" in alone.stderr) == (1, True)


def test_a_secret_in_the_environment_overrides_the_file(lab):
    cloud = OvnCloud(lab)
    sections = {"DEFAULT": {"metadata_proxy_shared_secret": "wrong"}}
    doorstep = Doorstep(cloud.host, Upstream(lab), cloud.ovn, sections, start=False)
    doorstep.start(env={_VARIABLE: SECRET})
    port = cloud.boot(cloud.network())
    assert port.instance_id in port.guest.wait_served(META_DATA, within=120, timeout=5).text
    said = run(COMMAND, "check", "--config-file", doorstep.config_file, env={_VARIABLE: SECRET}).stdout
    assert (_VARIABLE in said, SECRET in said) == (True, False)


def test_a_wrong_variable_is_named(tmp_path):
    done = run(COMMAND, "check", "--config-dir", tmp_path, env={"OS_DEFAULT__NOVA_METADATA_PORT": "x"}, check=False)
    assert (done.returncode, "OS_DEFAULT__NOVA_METADATA_PORT" in done.stderr) == (1, True)


@pytest.mark.parametrize(("secret", "status"), [("", 1), ("set", 0)])
def test_config_source_is_not_followed_and_check_says_so(lab, tmp_path, secret, status):
    server = Upstream(lab)
    sections = {
        "DEFAULT": {"config_source": "vault", "metadata_proxy_shared_secret": secret},
        "vault": {"driver": "remote_file", "uri": f"http://{server.address}:{server.port}/options"},
    }
    write_ini(tmp_path / "a.conf", sections)
    done = run(COMMAND, "check", "--config-dir", tmp_path, check=False)
    assert (done.returncode, server.received) == (status, [])
    assert "config_source is not followed" in done.stdout + done.stderr
