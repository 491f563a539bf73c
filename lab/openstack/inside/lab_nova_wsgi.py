"""Nova's metadata API, for gunicorn."""

import sys

# Nova would parse gunicorn's arguments as its own.
del sys.argv[1:]

from nova.wsgi.metadata import application  # noqa: E402, F401
