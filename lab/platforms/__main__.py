"""Run the matrix, or some of its rows: `python -m lab.platforms [ROW...]`."""

import sys

from lab.jobs import run_all

_MODULE = (sys.executable, "-m")
_SEALED = (*_MODULE, "lab.seal", *_MODULE)
# The longest come first, so that both cores are busy to the end.
ROWS = {
    "kernel-ovn": (*_SEALED, "lab.platforms.kernel_datapath", "ovn"),
    "kernel-ovs": (*_SEALED, "lab.platforms.kernel_datapath", "ovs"),
    "debian13": (*_MODULE, "lab.platforms.debian13", "core"),
    "neutron26": (*_MODULE, "lab.platforms.neutron26"),
    "no-ipv6": (*_SEALED, "lab.platforms.no_ipv6"),
    "lowest": (*_MODULE, "lab.platforms.pythons", "lowest"),
    "newest": (*_MODULE, "lab.platforms.pythons", "newest"),
    # OpenStack's upper constraints pin these versions of the library.
    "ovs-2025.1": (*_MODULE, "lab.platforms.pythons", "ovs==3.5.0"),
    "ovs-2025.2": (*_MODULE, "lab.platforms.pythons", "ovs==3.5.1"),
}


def main(names):
    if unknown := [name for name in names if name not in ROWS]:
        sys.exit(f"the matrix has no row {unknown[0]!r}; its rows are {', '.join(ROWS)}")
    return run_all({name: ROWS[name] for name in names or ROWS}, at_once=3)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
