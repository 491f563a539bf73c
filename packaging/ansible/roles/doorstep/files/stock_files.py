"""Print the configuration files of the process with this ID, in the order in which it reads them."""

import re
import sys
from pathlib import Path

# Neutron retitles its process, so the arguments are no longer apart.
command = Path("/proc", sys.argv[1], "cmdline").read_text().replace("\0", " ")
arguments = dict.fromkeys(re.findall(r"--config-(file|dir)[ =](/[^ )\]]+)", command))
if not arguments:
    sys.exit("the stock service's command names no file: set doorstep_stock_files")
for kind, path in arguments:
    for file in sorted(Path(path).glob("*.conf")) if kind == "dir" else [path]:
        print(file)
