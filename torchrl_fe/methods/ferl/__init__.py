"""Finite-Element Reinforcement Learning (Munos 1996, section 5): values on a mesh, from trajectories alone."""
