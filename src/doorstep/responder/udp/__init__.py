"""UDP channels, which HAProxy cannot carry."""
