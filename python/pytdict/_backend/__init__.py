"""Single arrays and tensors, to and from the library's memory, for NumPy and for PyTorch."""
