"""Tile sizes: each kernel's rule and candidates, and the tables that the tuner writes. No Triton is imported here."""
