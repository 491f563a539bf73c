"""The planning core turns a snapshot into the wanted state of the host. It does no I/O."""
