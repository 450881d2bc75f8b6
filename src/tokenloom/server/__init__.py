"""HTTP: each API dialect translates to one request type and from one event stream."""
