"""Guests' own metadata clients, other than cloud-init. They run only inside a lab guest's namespace."""
