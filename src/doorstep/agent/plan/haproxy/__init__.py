"""Write HAProxy's configuration. It names no port and no grant: those are in the maps."""
