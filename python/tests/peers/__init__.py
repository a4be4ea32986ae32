"""Tests that need PyTorch, tensordict, TorchRL or Gymnasium."""
