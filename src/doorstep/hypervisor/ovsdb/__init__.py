"""This is a thin layer over the `ovs` library."""
