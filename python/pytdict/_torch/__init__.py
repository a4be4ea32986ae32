"""The PyTorch layer. `storage` and `leaves` need only PyTorch, and the rest tensordict too."""
