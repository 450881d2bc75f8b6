"""The files and nodes that are read and written: ONNX models, .npz arrays, hints, and TensorRT's collectives."""
