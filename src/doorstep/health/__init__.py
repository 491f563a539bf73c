"""Check whether guests are served, for `doorstep status` and the metrics. Nothing here changes the host."""
