"""Read the manual's recipes for channels, so that tests run them as they stand."""

import re
import shlex
import tomllib

from lab.openstack.venvs import CHECKOUT
from lab.services import servers


def recipes(**backends):
    """Return these channels of the manual, each with the lab's backends in place of its own."""
    blocks = re.findall(r"```toml\n(.*?)```", (CHECKOUT / "docs/recipes.md").read_text(), re.DOTALL)
    written = tomllib.loads("\n".join(blocks))["channels"]
    return {
        name.replace("_", "-"): written[name.replace("_", "-")] | {"backends": each} for name, each in backends.items()
    }


def for_isolated_networks(lab):
    """Start a time server and a mirror, and return the words of the commands at the head of the page on channels."""
    mirror = servers.apache(lab, [("mirror.example.org", servers.fill_mirror(lab.folder("mirror")), None)]).wait()
    backends = {"ntp.example.org:123": str(servers.chrony(lab).wait()), "mirror.example.org:80": str(mirror)}
    lines = (CHECKOUT / "docs/channels.md").read_text().partition("```sh\n")[2].partition("```")[0].splitlines()
    return [[backends.get(word, word) for word in shlex.split(line)[1:]] for line in lines]
