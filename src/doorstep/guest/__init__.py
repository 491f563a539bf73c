"""The `doorstep-guest` command. Every module must run on Python 3.6 with the standard library alone."""
