"""Runs an original or a sharded graph with ONNX Runtime, in this process or in one process a rank."""
