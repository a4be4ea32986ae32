"""EmbeddingBag and the optimizers, beside those of PyTorch."""
