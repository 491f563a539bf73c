"""Writes the sample configuration and the manual's reference from the options. Run `./run generate`."""

from pathlib import Path

from doorstep.cli.diagnosis.configuration import NO_EFFECT
from doorstep.cli.sample_config import default_of, sample
from doorstep.common.config.options import ISSUER_OPTIONS, OPTIONS

ROOT = Path(__file__).resolve().parent.parent
INTRODUCTION = """\
# Configuration

<!-- Generated from src/doorstep/common/config/options.py by `./run generate`. -->

Doorstep reads `/etc/doorstep/doorstep.conf` and then the `*.conf` files in `/etc/doorstep/doorstep.conf.d`, which may
be links. With `--config-file` or `--config-dir` it reads those instead, folders last. Later files win.
A stock `metadata_agent.ini` or `neutron_ovn_metadata_agent.ini` works unchanged.
`doorstep sample-config` prints a file with every option, and `doorstep check` validates yours.

The agent applies an edit in about a second, and keeps the last good options if the edit is wrong. These need a
restart of the agent, which fails no request: `state_path`, `debug`, `driver`, `ovs_rundir`, `manage_services`,
`user`, `metrics_listen`, `monitor_all`, `report_liveness`, and all of `[ovs]` and `[ovn]`. Before you change
`state_path`, run `doorstep cleanup` with the old one.

A file that goes missing or is emptied changes nothing, since an editor may be replacing it. To drop a file for
good, remove it and then run `systemctl reload doorstep-agent`, which sends SIGHUP.

A variable such as `OS_DEFAULT__METADATA_PROXY_SHARED_SECRET` overrides the files, as it does for Neutron. Every
command then needs it, `doorstep status` too. `config_source` is not followed, and `doorstep check` says so.

In a value, write `$$` for a dollar sign. A file may have 1 MiB and 5,000 options, a line 16,384 characters, and
its values together 16 references such as `$state_path`.
"""


def reference():
    lines = [INTRODUCTION]
    for section, options in (OPTIONS | ISSUER_OPTIONS).items():
        where = (
            ["This section goes in [the issuer's own file](identity.md#running-the-issuer).", ""]
            if section in ISSUER_OPTIONS
            else []
        )
        lines += [f"## [{section}]", "", *where, "| Option | Default | Meaning |", "|---|---|---|"]
        for option in options:
            default = f"`{default_of(option)}`" if default_of(option) else ""
            lines.append(f"| `{option.name}` | {default} | {option.help} |")
        lines.append("")
    lines += ["## Stock options that have no effect", "", "| Options | Why |", "|---|---|"]
    for why in dict.fromkeys(NO_EFFECT.values()):
        names = ", ".join(f"`{name}`" for name, reason in NO_EFFECT.items() if reason == why)
        lines.append(f"| {names} | {why[0].upper()}{why[1:]} |")
    return "\n".join(lines) + "\n"


def files():
    return {ROOT / "docs/configuration.md": reference(), ROOT / "packaging/doorstep.conf.sample": sample()}


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
        print(f"wrote {path.relative_to(ROOT)}")
