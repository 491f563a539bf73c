"""A cloud with one server in it, and an operator's shell."""

import contextlib
import os
import shlex
import subprocess

from lab.agent import COMMAND
from lab.demo import heading
from lab.openstack.venvs import NEUTRON
from lab.site import Lab
from lab.whole_cloud.cloud import WholeCloud
from lab.whole_cloud.tenant import METADATA, SSH_OPTIONS, Tenant, User

_TIPS = """\
  openstack server list                          as a member of the project demo
  ssh {address} curl -s {url}/openstack/latest/meta_data.json
  doorstep {host} status                          on a hypervisor: {hosts}
  admin server migrate --live-migration --block-migration --wait {id}
  admin network doorstep host list               `admin` is `openstack` as the cloud's admin
  openstack server create --image tiny --flavor small --network private --key-name demo two
The services' logs are in {logs}. Leave with: exit"""


def _commands(cloud, tenant):
    """The shell's own commands, as the text of each one's script."""

    def words(*each):
        return shlex.join(map(str, each))

    def openstack(user):
        exports = "".join(f"export {words(f'{name}={value}')}\n" for name, value in user.env.items())
        return f'{exports}exec {words(NEUTRON.program("openstack"))} "$@"'

    def doorstep(name, each):
        env = (f"{key}={value}" for key, value in each.host.env.items())
        start = words("ip", "netns", "exec", name, "env", *env, COMMAND)
        return f'{name}) shift; exec {start} "$@" --config-file {words(each.config_file)} ;;\n'

    hosts = "".join(doorstep(*each) for each in cloud.doorsteps.items())
    usage = f"usage: doorstep {'|'.join(cloud.doorsteps)} COMMAND..."
    return {
        "openstack": openstack(tenant),
        "admin": openstack(User(cloud, cloud.keystone.admin)),
        "ssh": f'exec {words("/usr/bin/ssh", *SSH_OPTIONS, "-l", "root", "-i", tenant.key.private)} "$@"',
        "doorstep": f"case $1 in\n{hosts}*) echo {words(usage)} >&2; exit 2 ;;\nesac",
    }


def _visit(lab):
    heading("Starting Keystone, Placement, Glance, Nova, Neutron and two hypervisors, sealed off from this machine")
    cloud = WholeCloud(lab, "ovn")
    heading("Booting the server `one`, which gets its name, key and user data from Doorstep")
    tenant = Tenant(cloud, "demo")
    server = tenant.boot("one", '#!/bin/sh\necho "My user data says hello to $(hostname)"\n')
    print(server.console(), flush=True)
    tools = lab.folder("bin")
    for name, script in _commands(cloud, tenant).items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o700)
    heading("Things to try")
    places = {"host": server.host, "hosts": " or ".join(cloud.doorsteps), "logs": lab.directory}
    print(_TIPS.format(address=server.address, id=server.id, url=METADATA, **places), flush=True)
    env = os.environ | {"PS1": "cloud$ ", "PATH": f"{tools}:{os.environ['PATH']}", "HISTFILE": ""}
    subprocess.run(["bash", "--norc", "-i"], env=env, cwd=tenant.directory, check=False)


def main():
    with contextlib.suppress(KeyboardInterrupt), Lab() as lab:
        _visit(lab)
    heading("The cloud is gone.")
