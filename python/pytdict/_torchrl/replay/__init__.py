"""TorchRL's replay buffers, with their rows and priorities in the library's ring.

A buffer *adopts* the storage, writer and sampler that it is given: their classes change, so that
whoever else holds them, such as a scheduler, still holds the real ones. Each can be *released* to
TorchRL's class again, with all that it has, when it is asked for what a ring cannot do.
"""
