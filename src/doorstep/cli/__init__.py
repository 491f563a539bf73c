"""This package is the `doorstep` command."""
