"""The row cache, the bag, the optimizer and stateful tensors, for either backend."""
