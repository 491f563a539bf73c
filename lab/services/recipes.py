"""Read the manual's recipes for channels, so that tests run them as they stand."""

import re
import tomllib

from lab.openstack.venvs import CHECKOUT


def recipes(**backends):
    """Return these channels of the manual, each with the lab's backends in place of its own."""
    blocks = re.findall(r"```toml\n(.*?)```", (CHECKOUT / "docs/recipes.md").read_text(), re.DOTALL)
    written = tomllib.loads("\n".join(blocks))["channels"]
    return {
        name.replace("_", "-"): written[name.replace("_", "-")] | {"backends": each} for name, each in backends.items()
    }
