"""The rules for the classes of PyTorch, a file for each kind. Every file here is imported."""
