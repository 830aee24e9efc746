"""Files to tensors: a format gives a table, its columns get roles, and its rows form episodes."""

from torchrl_fe.logs.states import read_states

__all__ = ["read_states"]
