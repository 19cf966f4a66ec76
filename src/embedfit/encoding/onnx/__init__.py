"""The ONNX Runtime backend and the ONNX export."""
