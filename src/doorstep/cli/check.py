"""Run `doorstep check`."""

import argparse

from doorstep.cli import output
from doorstep.cli.diagnosis import configuration, versions
from doorstep.common.config.loader import DEFAULT_FILE, ConfigSource


def run(source: ConfigSource, _: argparse.Namespace) -> int:
    settings, mentions = source.load_with_mentions()
    findings = configuration.examine(settings, mentions)
    survey = versions.Survey()
    for part in survey.found:
        output.say(f"found {part}")
    findings.notes += survey.notes
    # Files are also checked on machines that will never run the agent.
    if versions.is_hypervisor(settings):
        findings.errors += survey.faults
    else:
        findings.notes += [f"this machine could not run the agent: {fault}" for fault in survey.faults]
    if not source.paths():
        output.say(f"note: no file was read, so these are the defaults; write {DEFAULT_FILE} or give --config-file")
    for note in findings.notes:
        output.say(f"note: {note}")
    for error in findings.errors:
        output.warn(error)
    if findings.errors:
        return 1
    scheme = "https" if settings.nova.tls else "http"
    nova = ", ".join(f"{scheme}://{endpoint}" for endpoint in settings.nova.endpoints)
    output.say(f"metadata from {settings.metadata_dir or f'Nova at {nova}'}")
    for channel in findings.channels:
        backends = ", ".join(map(str, channel.backends))
        output.say(f"channel {channel.name}: {channel.protocol} port {channel.port} to {backends}")
    output.say("The configuration is valid.")
    return 0
