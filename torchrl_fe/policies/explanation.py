"""The logged rows behind a decision."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Explanation:
    """A decision, and the logged transitions that it rests on."""

    actions: Tensor  # what `act` gives
    q_values: Tensor  # [..., m]
    rows: Tensor  # [..., m, k] of the log, nearest first; -1 pads a rare action
    distances: Tensor  # in the policy's scaled units
    weights: Tensor
    outside: Tensor  # [...]
