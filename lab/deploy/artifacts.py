"""Build what an operator would, on the workstation: packages, wheels and images. This runs outside the seal."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from lab.deploy.roots import BASE, ENV, WORKSTATION
from lab.openstack.venvs import CHECKOUT

RELEASED = "9c4b996"
# These are the checkout as it is, in a history of its own, and the same with one more commit.
VERSIONS = ("this", "next")
_AUTHOR = "-c", "user.name=Doorstep lab", "-c", "user.email=lab@example.org"
_PODMAN = "podman --root /srv/podman --cgroup-manager cgroupfs --events-backend none"


def _git(*words, cwd=CHECKOUT):
    command = "git", "-c", "safe.directory=*", *_AUTHOR, *map(str, words)
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


class Artifacts:
    """They go in the folder `work`, which the workstation and the hosts see as /srv."""

    def __init__(self, work):
        self.work = work

    def copy_source(self):
        source = self.work / "source"
        _git("init", "--quiet", source)
        for name in _git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
            if name and (CHECKOUT / name).exists():
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / name, source / name, follow_symlinks=False)
        _git("add", "--all", cwd=source)
        for version in VERSIONS:
            _git("commit", "--quiet", "--allow-empty", "--message", version, cwd=source)
            _git("clone", "--quiet", source, self.work / version)

    def build_packages(self):
        for version in VERSIONS:
            self._shell(f"packages of {version} commit", f"{version}/packaging/build-deb debs/{version}")

    def lint(self):
        self._shell("lintian", "lintian --allow-root --fail-on error,warning debs/this/*.deb debs/this/issuer/*.deb")
        self._shell("ansible-lint", "cd this/packaging/ansible && ansible-lint --offline --strict --profile production")

    def build_wheels(self):
        _git("clone", "--quiet", "--no-checkout", CHECKOUT, self.work / "released")
        _git("checkout", "--quiet", RELEASED, cwd=self.work / "released")
        wheel = "pip wheel --quiet --disable-pip-version-check"
        for version in ("released", *VERSIONS):
            self._shell(f"wheel of {version} commit", f"{wheel} --no-deps -w wheels/{version} ./{version}")
        self._shell(
            "the wheel's libraries",
            # A constraint may have no extras.
            "grep -vF '[' this/requirements-dev.txt >constraints.txt\n"
            f"{wheel} -c constraints.txt -w wheels/libraries $(echo wheels/this/*.whl)[issuer]"
            " && rm wheels/libraries/doorstep-*",
        )

    def add_older_python(self):
        """The first release does not run on Debian 13's Python, so the hosts borrow this machine's."""
        if sys.version_info >= (3, 13):
            sys.exit("the run `release` needs a machine with Python 3.11 or 3.12, such as Debian 12")
        stdlib = Path(sysconfig.get_path("stdlib"))
        shutil.copytree(stdlib, self.work / "python/lib" / stdlib.name, symlinks=True)
        (self.work / "python/bin").mkdir()
        shutil.copy(sys.executable, self.work / "python/bin/python")
        self._shell(
            "libraries for the older Python",
            """python/bin/python -m venv --without-pip /tmp/older
            pip --python /tmp/older wheel -q -c constraints.txt -w wheels/libraries wheels/this/*.whl
            rm wheels/libraries/doorstep-*""",
        )

    def build_images(self):
        """No registry is asked: the base is the lab's own Debian."""
        subprocess.run(["tar", "-C", BASE.path, "-cf", self.work / "base.tar", "."], check=True)
        self._shell("the base image", f"{_PODMAN} import base.tar localhost/base && rm base.tar")
        for version in VERSIONS:
            self._shell(
                f"image of {version} commit",
                f"""mkdir context-{version} && cp wheels/libraries/* wheels/{version}/* context-{version}
                {_PODMAN} build --isolation chroot --network host --format docker --build-arg BASE=localhost/base \
                    --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 \
                    -t localhost/doorstep:{version} -f {version}/packaging/container/Containerfile context-{version}
                {_PODMAN} save --format docker-archive -o {version}.tar localhost/doorstep:{version}""",
            )

    def files(self, pattern):
        """Return their paths as the workstation and the hosts see them."""
        return [f"/srv/{path.relative_to(self.work)}" for path in sorted(self.work.glob(pattern))]

    def _shell(self, what, script):
        print(f"Workstation: {what}", flush=True)
        command = WORKSTATION.command(self.work, "sh", "-ec", script)
        env = ENV | {"HOME": "/tmp", "PIP_CERT": "/etc/ssl/certs/ca-certificates.crt"}
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{what} failed:\n{done.stdout[-6000:]}{done.stderr[-6000:]}")
