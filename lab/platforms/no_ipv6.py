"""Serve guests on a kernel that was booted with ipv6.disable=1. This runs in the seal, and boots a VM."""

import sys

from lab.platforms import kernel_datapath
from lab.site import Lab
from lab.vm.machine import Machine


def main():
    with Lab() as lab:
        vm = Machine(lab, memory_mib=1536, own_clock=True, kernel_options="ipv6.disable=1")
        if vm.succeeds("test", "-e", "/proc/net/if_inet6"):
            sys.exit("the VM's kernel still has IPv6")
        done = kernel_datapath.run_tests(vm, "-q", "tests/platforms/test_served.py", "-k", "ovs and not return")
    print(done.stdout, done.stderr, end="")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
