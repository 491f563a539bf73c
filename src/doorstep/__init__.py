"""Metadata, service channels and trunk details for guests, from their own hypervisor.

The supported interfaces are the commands, options, routes and file formats in the manual.
The modules of this package are internal.
"""

__version__ = "0.1.0"
