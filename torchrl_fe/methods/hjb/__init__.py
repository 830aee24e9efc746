"""The Hamilton-Jacobi-Bellman equation, solved by finite elements (Munos 1996, section 4)."""

from torchrl_fe.methods.hjb.solver import solve_hjb

__all__ = ["solve_hjb"]
