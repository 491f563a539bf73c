"""Work out the version, for the build: `python3 packaging/version.py` prints it.

It is SERIES.COMMITS+gHASH. The count makes each commit newer than its parent, and needs no tag.
"""

import contextlib
import hashlib
import runpy
import subprocess
import sys
from pathlib import Path

SERIES = "0.3"
ROOT = Path(__file__).resolve().parent.parent
# Each build writes this file, so a copy of the source that has no history still knows what it is.
STAMP = ROOT / "src/doorstep/_version.py"


def _git(*words):
    # Root often builds a checkout that another account owns.
    command = "git", "-c", f"safe.directory={ROOT}", f"--git-dir={ROOT / '.git'}", f"--work-tree={ROOT}", *words
    return subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout


def _from_git():
    commits, commit = int(_git("rev-list", "--count", "HEAD")), _git("rev-parse", "HEAD").decode()
    edits = _git("diff", "--binary", "--no-ext-diff", "HEAD")
    return f"{SERIES}.{commits}+g{commit[:7]}" + (f".edit{hashlib.sha256(edits).hexdigest()[:6]}" if edits else "")


def version():
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if _git("rev-parse", "--is-shallow-repository").strip() == b"false":
            return _from_git()
    if not STAMP.exists():
        sys.exit("the version counts commits: install git, and build from a full clone (`git fetch --unshallow`)")
    return runpy.run_path(str(STAMP))["VERSION"]


if __name__ == "__main__":
    print(version())
