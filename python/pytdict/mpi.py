"""Whole dicts between MPI ranks. Importing this does not start MPI, so pools can be forked first.

`pytdict.torch.Communicator` is the same class for torch tensors.
"""

from pytdict._communicator import Communicator, Envelope, Request
from pytdict._mpi_library import extension

extension()

__all__ = ["Communicator", "Envelope", "Request"]
