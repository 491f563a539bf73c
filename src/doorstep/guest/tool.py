"""doorstep-guest keeps this VM's VLAN interfaces in step with its OpenStack trunks.

- An answer is checked whole before anything changes.
- It deletes only interfaces that carry its alias, and only addresses that its state file lists.
- A VLAN that something else made is adopted or left alone. It is never deleted, and never gets a rival.
- It adds no route but an address's own prefix, and not even that where it would take traffic from
  another interface or from the metadata address.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import time
import urllib.parse
from typing import Any, Dict, List, Optional, Sequence, Set, Tuple

from doorstep.guest.documents import IDENTIFIER, parse_channels, parse_trunks
from doorstep.guest.identity import fetch_identity, keep_token_fresh
from doorstep.guest.install import install
from doorstep.guest.interfaces import read_interfaces
from doorstep.guest.placement import is_plain_name, vlan_range
from doorstep.guest.reconcile import current_placement, reconcile
from doorstep.guest.service import CHANNELS_PATH, TRUNKS_PATH, Endpoint, Service, backoff, fetch
from doorstep.guest.system import Failure, printable, require_root, say, warn

RECHECK_SECONDS = 30
RECHECK_SECONDS_AFTER_PROBLEM = 5


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [["-" if value is None else printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def show(options: argparse.Namespace) -> int:
    document, trunks = fetch(options.url, options.timeout, TRUNKS_PATH, parse_trunks)
    if options.json:
        say(json.dumps(document, indent=2))
        return 0
    placement = current_placement(trunks, read_interfaces(), options)
    names = {vlan.subport.port_id: vlan.name for vlan in placement.vlans if vlan.existing and not vlan.existing.foreign}
    for trunk in trunks:
        say(f"Trunk on port {trunk.port_id} ({trunk.mac or 'MAC unknown'})")
        rows: List[Sequence[object]] = [("VLAN", "INTERFACE", "MAC", "MTU", "ADDRESSES", "SUBPORT")]
        for sub in sorted(trunk.subports, key=lambda subport: subport.vlan or 0):
            addresses = ",".join(sub.cidrs or []) or None
            rows.append((sub.vlan, names.get(sub.port_id), sub.mac, sub.mtu, addresses, sub.port_id))
        print_table(rows if trunk.subports else [["no subports"]], indent="  ")
    if not trunks:
        say("This instance has no trunks.")
    for message in placement.notes() + placement.problems:
        warn(message)
    return 0


def channels(options: argparse.Namespace) -> int:
    document, rows = fetch(options.url, options.timeout, CHANNELS_PATH, parse_channels)
    if options.json:
        say(json.dumps(document, indent=2))
    elif rows:
        print_table([["NAME", "PROTOCOL", "PORT", "DESCRIPTION"], *rows])
    else:
        say("No channels are open to this instance.")
    return 0


def identity(options: argparse.Namespace) -> int:
    service = Service(options.url)
    if options.file:
        keep_token_fresh(service, options.audience, options.file)
    else:
        say(fetch_identity(service, options.audience, options.timeout)[0])
    return 0


def apply(options: argparse.Namespace) -> int:
    if not options.dry_run:
        require_root("apply")
    outcome = reconcile(fetch(options.url, options.timeout, TRUNKS_PATH, parse_trunks)[1], options)
    for message in outcome.notes + outcome.problems:
        warn(message)
    if not outcome.changed and not outcome.problems:
        say("Nothing to change.")
    return 1 if outcome.problems else 0


def watch(options: argparse.Namespace) -> int:
    require_root("watch")
    service, pauses = Service(options.url), backoff()
    etag = ""
    reported: Set[str] = set()
    noted: Set[str] = set()
    while True:
        # Each return is also a chance to repair what changed on this side.
        hold = RECHECK_SECONDS_AFTER_PROBLEM if reported else RECHECK_SECONDS
        query = urllib.parse.urlencode({"wait_for_change": "true", "last_etag": etag, "timeout_sec": hold})
        started, previous = time.monotonic(), etag
        try:
            document, etag = service.get(f"{TRUNKS_PATH}?{query}", hold) if etag else service.get(TRUNKS_PATH)
            outcome = reconcile(parse_trunks(document), options)
        except (Failure, OSError) as error:
            etag, problems, pause = "", [f"{error}; trying again"], next(pauses)
        else:
            for note in outcome.notes:
                if note not in noted:
                    warn(note)
            noted, problems, pauses = set(outcome.notes), outcome.problems, backoff()
            # Do not spin if something on the way answers without waiting.
            pause = started + 1 - time.monotonic() if etag == previous else 0
        for problem in problems:
            if problem not in reported:
                warn(problem)
        if reported and not problems:
            say("In step with the cloud again.")
        reported = set(problems)
        time.sleep(max(pause, 0))


def normal_identifier(text: str) -> str:
    """Return a UUID in lower case, as Neutron writes it, and any other ID as it is."""
    return text.lower() if re.fullmatch(r"[0-9a-fA-F-]{36}", text) else text


def exclude_option(text: str) -> str:
    vlans = vlan_range(text)
    if vlans is not None and not (vlans and vlans[0] >= 1 and vlans[-1] <= 4094):
        raise argparse.ArgumentTypeError(f"{text!r} is not a VLAN ID or a rising range of them, from 1 to 4094")
    if not re.fullmatch(IDENTIFIER, text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a VLAN ID, a range such as 100-199, or a port's or network's ID"
        )
    return normal_identifier(text)


def parent_option(text: str) -> Tuple[str, str]:
    port_id, _, name = text.partition("=")
    if not re.fullmatch(IDENTIFIER, port_id) or not is_plain_name(name):
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT_ID=INTERFACE")
    return normal_identifier(port_id), name


def url_option(text: str) -> Endpoint:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(text)
        if url.scheme == "http" and url.hostname and url.path in ("", "/") and not url.query:
            return Endpoint(url.hostname, url.port or 80)
    raise argparse.ArgumentTypeError(f"{text!r} is not http://HOST[:PORT]")


def audience_option(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,255}", text):
        raise argparse.ArgumentTypeError("must be 1 to 255 printable ASCII characters, with no space")
    return text


def seconds_option(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds")
    return int(text)


OPTIONS: Dict[str, Dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "print the service's document"},
    "--dry-run": {"action": "store_true", "help": "print the changes without making them"},
    "--addresses": {
        "choices": ("static", "dhcp", "none"),
        "default": "static",
        "help": "where the VLANs' addresses come from (default: static, as Neutron assigned them)",
    },
    "--parent": {
        "type": parent_option,
        "action": "append",
        "default": [],
        "metavar": "PORT_ID=INTERFACE",
        "help": "a trunk's NIC, where the MAC does not tell; may be repeated",
    },
    "--exclude": {
        "type": exclude_option,
        "action": "append",
        "default": [],
        "metavar": "SUBPORTS",
        "help": "leave out a VLAN ID, a range such as 100-199, or a subport, parent port or network by its ID;"
        " may be repeated",
    },
    "--timeout": {
        "type": seconds_option,
        "default": 30,
        "metavar": "SECONDS",
        "help": "how long to keep trying the service (default: 30)",
    },
    "--audience": {"type": audience_option, "required": True, "help": "whom the token is for, as its verifier expects"},
    "--file": {"metavar": "PATH", "help": "keep running, and keep a fresh token in this file"},
    "--url": {"type": url_option, "help": "ask here instead of at the metadata addresses"},
}
COMMANDS = (
    (show, "list this instance's trunks and subports", "--json --parent --exclude --timeout"),
    (apply, "create, correct and remove VLAN interfaces, once", "--dry-run --addresses --parent --exclude --timeout"),
    (watch, "apply now, and at every change", "--addresses --parent --exclude"),
    (install, "install this tool, with a systemd unit that runs watch", "--addresses --parent --exclude"),
    (channels, "list the service channels that are open to this instance", "--json --timeout"),
    (identity, "print a signed token that says which instance this is", "--audience --file --timeout"),
)


def parse_options(arguments: Optional[Sequence[str]]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="doorstep-guest",
        description="Keep this VM's VLANs in step with its OpenStack trunks, and fetch its identity token.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.required = True
    for action, summary, flags in COMMANDS:
        command = commands.add_parser(action.__name__, help=summary, description=summary)
        command.set_defaults(action=action, dry_run=False)
        for flag in [*flags.split(), "--url"]:
            command.add_argument(flag, **OPTIONS[flag])
    return parser.parse_args(arguments)


def main(arguments: Optional[Sequence[str]] = None) -> int:
    options = parse_options(arguments)
    try:
        return int(options.action(options))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Failure, OSError) as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
