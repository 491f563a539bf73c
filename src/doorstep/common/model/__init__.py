"""This package has immutable values, and the checks of outside text. It does no I/O."""
