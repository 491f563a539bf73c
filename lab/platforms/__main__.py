"""Run the matrix, or some of its rows: `python -m lab.platforms [ROW...]`."""

import sys

from lab.jobs import run_all

AT_ONCE = 3
MODULE = (sys.executable, "-m")
SEALED = (*MODULE, "lab.seal", *MODULE)
# The longest come first, so that both cores are busy to the end.
ROWS = {
    "kernel-ovn": (*SEALED, "lab.platforms.kernel_datapath", "ovn"),
    "kernel-ovs": (*SEALED, "lab.platforms.kernel_datapath", "ovs"),
    "debian13": (*MODULE, "lab.platforms.debian13", "core"),
    "neutron26": (*MODULE, "lab.platforms.neutron26"),
    "no-ipv6": (*SEALED, "lab.platforms.no_ipv6"),
    "lowest": (*MODULE, "lab.platforms.pythons", "lowest"),
    "newest": (*MODULE, "lab.platforms.pythons", "newest"),
    # OpenStack's upper constraints pin these versions of the library.
    "ovs-2025.1": (*MODULE, "lab.platforms.pythons", "ovs==3.5.0"),
    "ovs-2025.2": (*MODULE, "lab.platforms.pythons", "ovs==3.5.1"),
}


def main(names):
    if unknown := [name for name in names if name not in ROWS]:
        sys.exit(f"the matrix has no row {unknown[0]!r}; its rows are {', '.join(ROWS)}")
    return run_all({name: ROWS[name] for name in names or ROWS}, AT_ONCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
