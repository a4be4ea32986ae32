"""The metaclass of our subclasses. Stable-Baselines3's classes are abstract base classes."""

from abc import ABCMeta

from pytdict._base.instances import LikeTheirs


class Meta(LikeTheirs, ABCMeta):
    pass
