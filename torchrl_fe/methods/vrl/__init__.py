"""Voronoi reinforcement learning (Fonteneau and Ernst 2010)."""
