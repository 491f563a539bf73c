"""Let callers with a certificate reach a port inside guests. Only a host with a listener imports this."""
