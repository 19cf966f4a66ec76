"""Encode texts as embeddings, with PyTorch or ONNX Runtime."""
