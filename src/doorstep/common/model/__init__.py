"""What Doorstep knows, as immutable values, and the formats it is stored in. No I/O."""
