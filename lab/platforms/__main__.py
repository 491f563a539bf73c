"""Run the matrix, or some of its rows: `python -m lab.platforms [ROW...]`.

Two rows run at a time. Each row's output is shown whole when it ends, and the last lines say which failed.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from lab.openstack.venvs import CHECKOUT

_MODULE = (sys.executable, "-m")
_SEALED = (*_MODULE, "lab.seal", *_MODULE)
# The longest come first, so that both cores are busy to the end.
ROWS = {
    "debian13": (*_MODULE, "lab.platforms.debian13", "core"),
    "neutron26": (*_MODULE, "lab.platforms.neutron26"),
    "no-ipv6": (*_SEALED, "lab.platforms.no_ipv6"),
    "lowest": (*_MODULE, "lab.platforms.pythons", "lowest"),
    "newest": (*_MODULE, "lab.platforms.pythons", "newest"),
    # OpenStack's upper constraints pin these versions of the library.
    "ovs-2025.1": (*_MODULE, "lab.platforms.pythons", "ovs==3.5.0"),
    "ovs-2025.2": (*_MODULE, "lab.platforms.pythons", "ovs==3.5.1"),
}


def _run(name):
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        done = subprocess.run(ROWS[name], cwd=CHECKOUT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False)
        log.seek(0)
        return name, done.returncode == 0, time.monotonic() - start, log.read()


def main(names):
    if unknown := [name for name in names if name not in ROWS]:
        sys.exit(f"the matrix has no row {unknown[0]!r}; its rows are {', '.join(ROWS)}")
    results = []
    with ThreadPoolExecutor(2) as pool:
        for future in as_completed([pool.submit(_run, name) for name in names or ROWS]):
            name, passed, seconds, output = future.result()
            print(f"\n===== {name}\n{output}", end="", flush=True)
            results.append((name, passed, seconds))
    print()
    for name, passed, seconds in results:
        print(f"{name:12} {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return 0 if all(passed for _, passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
