"""Any OpenStack API, for gunicorn: `lab_wsgi:load("keystone.wsgi.api")`."""

import importlib
import sys


def load(module):
    # The service would parse gunicorn's arguments as its own.
    del sys.argv[1:]
    return importlib.import_module(module).application
