"""Placements, the compiler that writes all communication, and the collectives."""
