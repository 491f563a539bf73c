"""Look inside a booted host."""

from lab.deploy.site import expect

_PATTERNS = {
    "haproxy": "unix@haproxy.sock",
    "responder": "-m doorstep.responder",
    "agent": "doorstep agent$",
}
# Each of these prints what is left of Doorstep. The journal and dpkg's log may remember it.
_TRACES = """
find / -xdev -iname '*doorstep*' -not -path '/srv/*' -not -path '/root/.ansible/*' -prune
grep doorstep /etc/passwd /etc/group
ip netns list | grep doorstep
ip -o link | grep -E 'doorstep|ds[io]-'
ovsdb-client dump | grep -i doorstep
pgrep -a -f 'doorstep[ .]|unix@haproxy.sock|^sleep'
systemctl list-units --all --no-legend --state=active,failed 'doorstep*'
podman images --noheading | grep doorstep
"""


def pids(host, program):
    return set(host.run("pgrep", "-f", "--", _PATTERNS[program], check=False).stdout.split())


def installed_version(host):
    return host.shell("doorstep --version").split()[-1]


def expect_no_trace(host):
    expect(host.run("sh", input=_TRACES, check=False).stdout, "", "what is left of Doorstep")
