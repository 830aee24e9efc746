"""How far to trust what was learned from a log, before it is tried."""

from torchrl_fe.trust.certificate import Certificate, certify
from torchrl_fe.trust.estimate import Estimate, estimate_return
from torchrl_fe.trust.sparsity import Sparsity, sparsity

__all__ = ["Certificate", "Estimate", "Sparsity", "certify", "estimate_return", "sparsity"]
