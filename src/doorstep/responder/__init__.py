"""The unprivileged process behind HAProxy: serves what HAProxy cannot."""
