"""What more than one of Doorstep's programs uses. It imports none of them."""
