"""Where facts come from: the OVS and OVN databases, files and DNS."""
