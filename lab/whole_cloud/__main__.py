"""Build a whole OpenStack cloud, sealed off from this machine, and boot servers from Doorstep in it."""

import argparse
import os
import sys

from lab import seal
from lab.jobs import run_all
from lab.whole_cloud import shell

_PYTEST = seal.pytest_command()
# A step builds on the one before it, so the first failure ends a part.
_OPTIONS = ("--verbose", "--exitfirst", "--timeout=1800", "--durations=0", "--durations-min=1", "-rfEP")
# Each part builds a cloud of its own.
_PARTS = {
    "life": "test_life.py",
    "tempest": "test_tempest.py",
    "identity": "test_identity.py",
    "window": "test_boot_window.py",
    "isolated": "test_isolated.py",
    "ml2-ovs": "test_ml2_ovs.py",
    "handover": "test_handover.py",
}
_SHORT = {"short": "test_short.py"}


def main():
    parser = argparse.ArgumentParser(prog="./run cloud", description=__doc__, allow_abbrev=False)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--short", action="store_true", help="only one boot and one live migration")
    choice.add_argument("--only", choices=_PARTS, help="only this part of the scenarios")
    choice.add_argument("--shell", action="store_true", help="no scenarios: open a shell with `openstack` ready")
    options = parser.parse_args()
    seal.require()
    # The caller's own settings may name a real cloud.
    for name in [name for name in os.environ if name.startswith("OS_")]:
        del os.environ[name]
    if options.shell:
        return shell.main()
    parts = _SHORT if options.short else {name: file for name, file in _PARTS.items() if options.only in (None, name)}
    print(f"Running {', '.join(parts)}. Each takes some minutes, and reports when it ends.", flush=True)
    return run_all({name: (*_PYTEST, *_OPTIONS, f"tests/whole_cloud/{file}") for name, file in parts.items()}, 1)


if __name__ == "__main__":
    sys.exit(main())
