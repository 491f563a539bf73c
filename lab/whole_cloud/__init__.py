"""A whole OpenStack cloud, whose servers are QEMU guests that boot from Doorstep."""
