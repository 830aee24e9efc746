"""Controllers that act without torch or this package. Each format is written from a `Controller`."""

from torchrl_fe.export.formats import Budget, export

__all__ = ["Budget", "export"]
