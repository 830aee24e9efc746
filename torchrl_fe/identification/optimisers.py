"""Library optimisers, for functions of torch tensors. The classes of torch.optim take over a second to import."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchrl_fe.support.threads import scipy_on_one_thread

_QUASI_NEWTON_STEPS = 40
_LEARNING_RATE = 0.01


@torch.inference_mode(False)
@torch.enable_grad()
def minimise(start: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
    """By limited-memory BFGS."""
    import scipy.optimize  # slow to load, and most fits copy no controller

    def value_and_slope(point: object) -> tuple[float, object]:
        weights = start.new_tensor(point).view(start.shape).requires_grad_()
        value = loss(weights)
        return value.item(), torch.autograd.grad(value, weights)[0].flatten().cpu().numpy()

    options = {"maxiter": _QUASI_NEWTON_STEPS, "ftol": 1e-7, "gtol": 0}
    first = start.flatten().cpu().numpy()
    with scipy_on_one_thread():
        found = scipy.optimize.minimize(value_and_slope, first, method="L-BFGS-B", jac=True, options=options)
    return start.new_tensor(found.x).view(start.shape)


@torch.inference_mode(False)
@torch.enable_grad()
def descend(
    start: Sequence[Tensor], loss: Callable[[tuple[Tensor, ...], Tensor], Tensor], batches: Tensor
) -> tuple[Tensor, ...]:
    """By Adam, with a step for each batch, at a rate that falls to zero."""
    weights = [each.clone().requires_grad_() for each in start]
    means, squares = ([torch.zeros_like(each) for each in start] for _ in range(2))
    counts = [each.new_zeros(()) for each in start]
    settings: dict[str, Any] = {
        "beta1": 0.9,
        "beta2": 0.99,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "amsgrad": False,
        "maximize": False,
    }
    for step, batch in enumerate(batches):
        slopes = list(torch.autograd.grad(loss(tuple(weights), batch), weights))
        rate = _LEARNING_RATE * (1 - step / len(batches))
        with torch.no_grad():
            adam(weights, slopes, means, squares, [], counts, fused=True, lr=rate, **settings)
    return tuple(each.detach() for each in weights)
