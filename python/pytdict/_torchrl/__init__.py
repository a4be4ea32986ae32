"""The front ends for TorchRL. Its private names are used in this package alone."""

from pytdict._torch import versions

# Any minor release may change those names.
versions.require("pytdict.torchrl", "torchrl", ((0, 15),))
