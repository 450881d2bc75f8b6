"""Sharding of ONNX graphs."""
