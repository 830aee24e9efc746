"""Voronoi reinforcement learning (Fonteneau and Ernst 2010)."""

from torchrl_fe.methods.vrl.fit import fit_vrl

__all__ = ["fit_vrl"]
