"""The rules of `accelerate` for the classes of transformers. Every file here is imported."""
