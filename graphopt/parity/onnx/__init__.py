"""What the check does only for ONNX files."""
