"""ONNX files to and from the in-memory graph, with large tensors left on disk."""
