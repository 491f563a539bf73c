"""systemd-networkd is told to leave this tool's VLANs alone. NetworkManager does so without being told."""

import contextlib
import fnmatch
import glob
import os
import re
from typing import Sequence

from doorstep.guest.system import first_match, read_text, run, warn, write_if_changed

NETWORKD_FILE = "/run/systemd/network/00-doorstep-guest.network"
NETWORKD_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


def might_match_vlan(network_file: str, names: Sequence[str]) -> bool:
    """Tell whether a .network file could apply to a VLAN with one of these names. In doubt, say that it could."""
    match = first_match(r"(?ms)^\s*\[Match\](.*?)(?:^\s*\[|\Z)", network_file) or ""

    def admits(key: str, value: str) -> bool:
        listed = " ".join(re.findall(rf"(?m)^[ \t]*{key}[ \t]*=(.*)", match)).strip()
        is_listed = any(fnmatch.fnmatchcase(value, word.strip("\"'")) for word in listed.lstrip("!").split())
        return not listed or is_listed != listed.startswith("!")

    # A VLAN has no permanent MAC.
    is_for_vlans = admits("Type", "vlan") and admits("Kind", "vlan") and admits("PermanentMACAddress", "")
    return is_for_vlans and any(admits("Name", name) for name in names)


def hide_from_networkd(names: Sequence[str], new_names: Sequence[str]) -> None:
    """Mark the VLANs as unmanaged, or a .network file that matches "e*" or the parent's MAC would run DHCP on them."""
    if not os.path.isdir("/run/systemd/system"):
        return
    if not names:
        with contextlib.suppress(FileNotFoundError):
            os.remove(NETWORKD_FILE)
        return
    matches = "".join(f"Name={name}\n" for name in sorted(names))
    text = f"# Written by doorstep-guest.\n[Match]\n{matches}\n[Link]\nUnmanaged=yes\n"
    if not write_if_changed(NETWORKD_FILE, text):
        return
    # Reload only where it is needed: it restarts DHCP on each NIC whose file netplan has rewritten.
    others = [path for folder in NETWORKD_FOLDERS for path in glob.glob(folder + "/systemd/network/*.network")]
    contents = (read_text(path) for path in others if path != NETWORKD_FILE)
    is_needed = any(content and might_match_vlan(content, new_names) for content in contents)
    if is_needed and run(["systemctl", "is-active", "--quiet", "systemd-networkd.service"])[0] == 0:
        status, _, errors = run(["networkctl", "reload"])
        if status:
            warn(f"systemd-networkd will not read {NETWORKD_FILE} until it restarts: {errors.strip()}")
