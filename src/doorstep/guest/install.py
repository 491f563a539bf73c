"""The tool installs itself as one file, with a systemd unit that runs `watch`."""

import argparse
import json
import os
import sys

from doorstep.guest.join import single_file
from doorstep.guest.system import Failure, output_of, require_root, say, write_if_changed

INSTALLED_TOOL = "/usr/local/bin/doorstep-guest"
UNIT = "doorstep-guest.service"


def unit_text(options: argparse.Namespace) -> str:
    words = [os.path.realpath(sys.executable), "-I", INSTALLED_TOOL, "watch", "--addresses", options.addresses]
    # The unversioned name outlives an upgrade of the distribution.
    if os.path.realpath("/usr/bin/python3") == words[0]:
        words[0] = "/usr/bin/python3"
    for port_id, name in options.parent:
        words += ["--parent", f"{port_id}={name}"]
    for word in options.exclude:
        words += ["--exclude", word]
    if options.url:
        host = f"[{options.url.host}]" if ":" in options.url.host else options.url.host
        words += ["--url", f"http://{host}:{options.url.port}"]
    command = " ".join(json.dumps(word, ensure_ascii=False) for word in words)
    return f"""[Unit]
Description=VLAN interfaces for this instance's OpenStack trunks
Wants=network-online.target
After=network-online.target

[Service]
ExecStart={command.replace("%", "%%").replace("$", "$$")}
SyslogIdentifier=doorstep-guest
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def install(options: argparse.Namespace) -> int:
    require_root("install")
    if not os.path.isdir("/run/systemd/system"):
        raise Failure("systemd is not running; have your init system run `doorstep-guest watch`")
    changed = write_if_changed(INSTALLED_TOOL, single_file(), 0o755)
    os.chmod(INSTALLED_TOOL, 0o755)
    changed |= write_if_changed("/etc/systemd/system/" + UNIT, unit_text(options))
    output_of("systemctl", "--no-reload", "enable", UNIT)
    if changed:
        output_of("systemctl", "daemon-reload")
    # Waiting could deadlock a boot script that the network is ordered after.
    output_of("systemctl", "--no-block", "restart" if changed else "start", UNIT)
    say(f"Installed {INSTALLED_TOOL} and started {UNIT}.")
    return 0
