"""Work out what Doorstep would do on this host, and change nothing."""
