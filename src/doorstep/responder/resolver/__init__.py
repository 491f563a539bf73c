"""Answer guests' DNS queries on `dns` channels. Only a host that has one imports this."""
