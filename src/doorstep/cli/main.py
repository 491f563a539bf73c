"""Run one command. Only that command's module is imported, so `status` does not load the agent."""

import importlib
import locale
import os
import signal
import sys
from collections.abc import Sequence

from doorstep.cli import output, parser
from doorstep.common.config.loader import ConfigSource
from doorstep.common.errors import DoorstepError, HostError


def main(argv: Sequence[str] | None = None) -> int:
    # oslo.config reads its files in the locale's encoding, and a secret must be the same bytes under any.
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    words = sys.argv[1:] if argv is None else argv
    if not words:
        parser.build().print_help(sys.stderr)
        return 2
    arguments = parser.build().parse_args(words)
    try:
        if arguments.needs_root and os.geteuid() != 0:
            raise HostError("this command must run as root")
        module, _, function = arguments.handler.rpartition(".")
        handler = getattr(importlib.import_module(f"doorstep.cli.{module}"), function)
        status = int(handler(ConfigSource(arguments.config_file, arguments.config_dir), arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (DoorstepError, OSError) as error:
        output.warn(str(error))
        return 1
