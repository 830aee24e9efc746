"""The numbers that the programs are drawn from and stated in."""

import numpy as np
import torch

DISCOUNTS = (0.5, 0.9, 0.95, 0.99, 0.999, 0.9995)


def doubles(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.float64)


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))
