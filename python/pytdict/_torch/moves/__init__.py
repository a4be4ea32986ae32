"""Giving a torch dict other memory, in such a way that earlier tensors and views follow it."""
