"""Whole dicts between MPI ranks. Importing this does not start MPI, so pools can be forked first.

`pytdict.torch.Communicator` is the same class for torch tensors.
"""

from pytdict._distributed.communicator import Communicator, Envelope, Request
from pytdict._distributed.library import extension

extension()

__all__ = ["Communicator", "Envelope", "Request"]
