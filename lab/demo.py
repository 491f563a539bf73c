"""Two guests with one address, each served its own metadata; a channel; a trunk; guards; a token; a shell."""

import argparse
import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

from lab.clouds import OvnCloud
from lab.deployment import channels_toml
from lab.guards import EVERY_GUARD, TOKEN, TOKEN_PATH, TTL
from lab.guest import METADATA
from lab.guest_setups import add_pod
from lab.issuer import Issuer, ask
from lab.services.servers import chrony
from lab.site import Lab
from lab.system import inside, wait_until
from lab.upstream import Upstream

URL = "http://169.254.169.254"
MIRROR = "mirror.example.org"
TOOLS = os.path.dirname(sys.executable)


def heading(text):
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def show(name, port, command, prefix=()):
    done = port.guest.run(*prefix, "sh", "-c", command, env={"PATH": f"{TOOLS}:{os.environ['PATH']}"}, check=False)
    print(f"{name}$ {command}\n{(done.stdout + done.stderr).rstrip()}", flush=True)


def add_instance(folder, port, name):
    (folder / port.instance_id).mkdir()
    (folder / port.instance_id / "instance.toml").write_text(f'hostname = "{name}"\n')
    (folder / port.instance_id / "user_data").write_text(f"#cloud-config\nfinal_message: I am {name}\n")


def shell(name, port):
    heading(f"A shell inside {name}. Try: curl {URL}/openstack/latest/meta_data.json    Leave with: exit")
    environment = {**os.environ, "PS1": f"{name}$ ", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    with inside(port.guest.namespace):
        subprocess.run(["bash", "--norc", "-i"], env=environment, check=False)


def everyones_channels(lab):
    mirror = Upstream(lab, secret=None)
    mirror.script = lambda _: (200, {}, b"Origin: the operator's mirror")
    named = {"protocol": "http", "port": 80, "names": [MIRROR], "backends": [f"{mirror.address}:{mirror.port}"]}
    clock = {"protocol": "udp", "port": 123, "backends": [chrony(lab).wait()]}
    channels = {"resolver": {"protocol": "dns", "port": 53}, "time": clock, "mirror": named}
    return {name: keys | {"networks": ["*"]} for name, keys in channels.items()}


def demo(lab, offer_shell):
    heading("Starting OVN, a hypervisor and Doorstep, sealed off from this machine")
    cloud, instances, channels_file = OvnCloud(lab), lab.folder("instances"), lab.directory / "channels.toml"
    red, blue = (cloud.port(cloud.network("10.0.0.0/24")) for _ in range(2))
    for name, port in (("red", red), ("blue", blue)):
        add_instance(instances, port, name)
    licences = Upstream(lab)
    licences.script = lambda received: (200, {}, f"licensed to {''.join(received.header('X-Instance'))}".encode())
    licence = {"protocol": "http", "port": 8080, "backends": [f"{licences.address}:{licences.port}"]}
    licence |= {"networks": [red.network.id], "headers": {"X-Instance": "{instance_id}"}}
    channels_file.write_text(channels_toml({"licence": licence, **everyones_channels(lab)}))
    doorstep = cloud.doorstep(metadata_dir=instances, channels_file=channels_file)

    heading(f"Two guests, both {red.addresses[0]}, on networks with no router and no DHCP agent")
    for name, port in (("red", red), ("blue", blue)):
        guest = cloud.guest_for(port)
        with guest.impatient():
            cloud.plug(port, guest)
            guest.wait_served(connect_timeout=0.05, timeout=5)
        show(name, port, f"curl -s {URL}/latest/meta-data/hostname")
    show("blue", blue, "curl -s 'http://[fe80::a9fe:a9fe%25eth0]/openstack/latest/user_data'")

    heading("A channel to a licence server, open only on red's network")
    for name, port in (("red", red), ("blue", blue)):
        show(name, port, f"curl -s {URL}:8080 || echo closed")

    heading("A resolver, a time server, and a package mirror under its usual name, open to everyone")
    # A real guest learns this by DHCP, for which the demo's have no client.
    (lab.directory / "resolv.conf").write_text(f"nameserver {METADATA[4]}\n")
    private = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {lab.directory}/resolv.conf /etc/resolv.conf && "$@"',
        "-",
    )
    # With -Q, chrony only says how wrong the clock is.
    clock = f"chronyd -Q -u root 'server {METADATA[4]} iburst maxsamples 1' 2>&1 | grep -o 'System clock.*'"
    for command in (f"getent hosts {MIRROR}", clock, f"curl -s http://{MIRROR}/debian/Release"):
        show("blue", blue, command, private)

    heading("A subport is added to red's trunk")
    cloud.add_subport(red, cloud.network("192.168.7.0/24"), vlan=7)
    wait_until(lambda: "segmentation_id" in red.guest.request("/doorstep/v1/trunks").text, "the subport")
    show("red", red, "doorstep-guest show")

    heading("Blue's owner turns every guard on, and its boot is over")
    blue.policy = {**EVERY_GUARD, "boot_seconds": 1}
    cloud.save(blue)
    wait_until(lambda: blue.guest.request("/").status == 401, "the policy")
    show("blue", blue, f"curl -s {URL}/openstack/latest/meta_data.json")
    token = f"TOKEN=$(curl -s -X PUT -H '{TTL}: 60' {URL}{TOKEN_PATH})"
    for path in ("meta-data/hostname", "user-data"):
        show("blue", blue, f'{token}; \\\n      curl -s -H "{TOKEN}: $TOKEN" {URL}/latest/{path}')

    heading("Red's owner sets a hop limit, and red runs a container behind NAT")
    red.policy = {"hop_limit": 1}
    cloud.save(red)
    wait_until(lambda: doorstep.own_policy(red.id), "the policy")
    pod = SimpleNamespace(guest=add_pod(red.guest, masquerade=True))
    show("container", pod, f"curl -s {URL}/latest/meta-data/hostname")
    show("container", pod, f"curl -s {URL}/latest/user-data")
    show("red", red, f"curl -s {URL}/latest/user-data")

    heading("Red proves who it is, with a token that the cloud's issuer signs")
    issuer = Issuer(lab, start=False)
    issuer.place(red)
    issuer.start()
    issuer.enrol(doorstep)
    show("red", red, "doorstep-guest identity --audience vault | cut -c1-60")
    claims = issuer.verify(ask(red.guest).text)
    print(f"A verifier that knows only {issuer.url} accepts it:", flush=True)
    print(*(f"  {name}: {claims[name]}" for name in ("sub", "aud", "port_id")), sep="\n", flush=True)

    heading("On the hypervisor")
    print(f"host$ doorstep status\n{doorstep.command('status').stdout.rstrip()}", flush=True)
    if offer_shell:
        shell("red", red)


def main():
    parser = argparse.ArgumentParser(prog="./run demo", description=__doc__)
    parser.add_argument("--no-shell", action="store_true", help="end after the tour")
    offer_shell = not parser.parse_args().no_shell and sys.stdin.isatty()
    with contextlib.suppress(KeyboardInterrupt), Lab() as lab:
        demo(lab, offer_shell)
    heading("The lab is gone.")


if __name__ == "__main__":
    main()
