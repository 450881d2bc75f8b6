"""Building one rank, and its step loop."""
