"""pytdict.torchrl's replay buffers, beside TorchRL's."""
