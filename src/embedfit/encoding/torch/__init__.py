"""The PyTorch backend, which runs Hugging Face models on packed sequences."""
