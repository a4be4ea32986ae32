"""The replay buffer and the batch loader."""

# A stored pickle may name the class here; see pytdict._stored_names.
from pytdict._replay.buffer import ReplayBuffer as ReplayBuffer
