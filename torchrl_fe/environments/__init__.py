"""Gymnasium environments: collecting logs from them, and scoring policies on them."""

from torchrl_fe.environments.collection import collect
from torchrl_fe.environments.evaluation import Score, evaluate

__all__ = ["Score", "collect", "evaluate"]
