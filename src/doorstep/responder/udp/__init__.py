"""Carry the UDP channels, which HAProxy cannot carry."""
