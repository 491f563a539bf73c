"""The responder is the unprivileged process behind HAProxy. It serves what HAProxy cannot."""
