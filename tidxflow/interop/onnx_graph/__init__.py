"""A model as ONNX graphs. It needs the `onnx` extra."""
