"""Finite-Element Reinforcement Learning (Munos 1996, section 5): values on a mesh, from trajectories alone."""

from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.methods.ferl.learning import learn_ferl

__all__ = ["FERL", "learn_ferl"]
