"""The Hamilton-Jacobi-Bellman equation, solved by finite elements (Munos 1996, section 4)."""
