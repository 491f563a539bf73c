"""Neutron's API, for gunicorn."""

import sys

# Neutron would parse gunicorn's arguments as its own.
del sys.argv[1:]

from neutron.wsgi.api import application  # noqa: E402, F401
