"""Feedback laws as ONNX graphs."""
