"""Works out what Doorstep would do on this host, and changes nothing."""
