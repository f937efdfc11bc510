"""The functions over arrays, as operators of `torch.library` and as functions on tensors."""
