"""The ranks' processes, their sockets, and the router."""
