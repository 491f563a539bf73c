"""Drivers that make one part of the host match the plan."""
