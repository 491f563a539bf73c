"""The planning core: a snapshot in, the wanted state of the host out. No I/O."""
