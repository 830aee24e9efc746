"""Least squares with a ridge, which every regression on a log goes through."""

import torch
from torch import Tensor

RIDGE = 1e-8  # for each row; the features are of order 1


def ridge(design: Tensor, targets: Tensor, strength: float = RIDGE) -> Tensor:
    """The weights that best give `targets` `[n, outputs]` from `design` `[n, features]`."""
    return solve_with_a_ridge(design.T @ design, design.T @ targets, strength * len(design))


def solve_with_a_ridge(gram: Tensor, moments: Tensor, strength: float | Tensor) -> Tensor:
    """The normal equations, or a batch of them."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_ex(gram + strength * identity, moments).result


def left_by(inputs: Tensor, targets: Tensor) -> Tensor:
    """What an affine function of the inputs does not explain."""
    inputs, targets = (each - each.mean(0) for each in (inputs, targets))
    inputs = inputs / size_of(inputs)
    return targets - inputs @ ridge(inputs, targets)


def size_of(values: Tensor) -> Tensor:
    """The root mean square, which is never quite 0."""
    return values.square().mean(0).sqrt() + 1e-150
