"""Learns the graph of one row from a function that was written for batches of tensors or NumPy arrays."""

from torchrl_fe.graph.tracing.refusals import KeepsState, Untraceable
from torchrl_fe.graph.tracing.replay import Trace
from torchrl_fe.graph.tracing.trials import trace

__all__ = ["KeepsState", "Trace", "Untraceable", "trace"]
