"""EmbeddingBag and ModuleOptimizer, which join those parts to torch.nn."""
