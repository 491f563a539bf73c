"""Install a program from conda-forge: `python -m lab.conda NAME VERSION`. Only long runs need one."""

import shutil
import subprocess
import sys

from lab.openstack.venvs import CACHE


def program(name, version):
    return CACHE / f"{name}{version}" / "bin" / name


def install(name, version):
    """Return the program's path. The first call needs the package index, so it runs outside the seal."""
    folder = program(name, version).parents[1]
    if not (folder / "done").exists():
        if not shutil.which("micromamba"):
            sys.exit(f"this needs micromamba, to install {name} {version} from conda-forge")
        print(f"Installing {name} {version} from conda-forge into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        subprocess.run(["micromamba", "create", "-qy", "--prefix", folder, *channel, f"{name}={version}"], check=True)
        (folder / "done").touch()
    return program(name, version)


if __name__ == "__main__":
    install(*sys.argv[1:])
