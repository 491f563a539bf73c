"""The issuer signs identity tokens for guests, once the cloud confirms what their host says."""
