"""Quantised checkpoints: their schemes, and the repacking into the device formats of kernels/matrix.py."""
