"""Metadata, service channels and trunk details for guests, from their own hypervisor.

The supported interfaces are the commands, options, routes and file formats in the manual.
The modules of this package are internal.
"""

__version__: str
try:
    # The build writes this module.
    from doorstep._version import VERSION

    __version__ = VERSION
except ImportError:
    __version__ = "0+unbuilt"
