"""Test Doorstep on another Python, or with other libraries: `python -m lab.platforms.pythons NAME`.

Each run makes its environment anew, which takes seconds. That needs the package index, so only the tests are sealed.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from lab import conda, seal
from lab.openstack.install import uv
from lab.openstack.venvs import CHECKOUT

NEWEST = "3.15"
# No unit test uses these, and they are large or slow to reach a new Python.
_UNUSED = {"import-linter", "matplotlib", "mypy"}
_SERVED = "tests/platforms/test_served.py"


def _usual_versions():
    lines = (CHECKOUT / "requirements-dev.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if line and not line.startswith("#"))
    return {name: version for name, version in pins if name not in _UNUSED}


def _lowest_versions():
    versions = {}
    for requirement in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]:
        floor = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
        if not floor:
            sys.exit(f"pyproject.toml gives no lowest version in {requirement!r}")
        versions[floor[1]] = floor[2]
    return versions


def _newest_python():
    found = shutil.which(f"python{NEWEST}")
    # A version manager's stub is on PATH even when its Python is not selected.
    if found and subprocess.run([found, "-c", ""], capture_output=True, check=False).returncode == 0:
        return found
    return conda.install("python", NEWEST)


def _test(python, versions, *tests):
    with tempfile.TemporaryDirectory(prefix="doorstep-") as folder:
        # The responder, which is not root, runs from here.
        Path(folder).chmod(0o755)
        pins = [f"{name}=={version}" for name, version in (_usual_versions() | versions).items()]
        uv("venv", "--quiet", "--python", python, folder)
        uv("pip", "install", "--quiet", "--compile-bytecode", "--python", folder, *pins, "-e", CHECKOUT)
        python = f"{folder}/bin/python"
        subprocess.run([python, "--version"], check=True)
        print(*(f"{name} {version}" for name, version in versions.items()), sep=", ", flush=True)
        return subprocess.run(seal.pytest_command("-q", *tests, python=python), cwd=CHECKOUT, check=False).returncode


def main(name):
    if name == "lowest":
        return _test(sys.executable, _lowest_versions(), "tests/unit", _SERVED)
    if name == "newest":
        return _test(_newest_python(), {}, "tests/unit", _SERVED)
    library, _, version = name.partition("==")
    return _test(sys.executable, {library: version}, _SERVED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
