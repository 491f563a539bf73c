"""This is a thin layer over the `ovs` library. Only this package touches that library's internals."""
