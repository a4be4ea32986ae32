"""The PyTorch dicts, which are subclasses of tensordict's.

`dicts` has the classes, and names the function that implements each override.
"""

from pytdict._torch import versions  # noqa: F401  (first, for its clear errors)
