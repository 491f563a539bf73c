"""More than one of Doorstep's programs uses this package. It imports none of them."""
