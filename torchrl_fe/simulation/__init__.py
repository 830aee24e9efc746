"""Following a problem: the survey of its functions, the one integrator, and the simulators."""
