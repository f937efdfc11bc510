"""fastattn inside PyTorch and transformers."""
