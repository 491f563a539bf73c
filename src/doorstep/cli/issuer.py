"""Run `doorstep issuer`."""

import argparse
import logging
import math
import os
import resource
import time

import uvloop

from doorstep.cli import output
from doorstep.common.config.loader import ConfigSource
from doorstep.common.config.options import ISSUER_OPTIONS
from doorstep.common.errors import HostError


def run(source: ConfigSource, arguments: argparse.Namespace) -> int:
    try:
        from doorstep.issuer import check, inputs, keys, server, settings
    except ModuleNotFoundError as error:
        remedy = "install the extra `issuer`, or the package doorstep-issuer"
        raise HostError(f"the issuer needs the module {error.name}: {remedy}") from None
    if arguments.rotate is not None:
        folder = settings.issuer_settings(source.read(ISSUER_OPTIONS)).keys_dir
        output.say(f"added {keys.add_key(folder, math.ceil(time.time() + arguments.rotate))}")
    elif arguments.check:
        errors, notes = check.examine(inputs.load(source), arguments.offline)
        for note in notes:
            output.say(f"note: {note}")
        for fault in errors:
            output.warn(fault)
        if errors:
            return 1
        output.say("The configuration is valid.")
    else:
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("doorstep").setLevel(logging.INFO)
        if os.geteuid() == 0:
            logging.warning("the issuer needs no root; run it under an account of its own")
        # Each host keeps a few connections open.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        uvloop.run(server.Issuer(source).serve())
    return 0
