"""What the user states: a log of transitions, a step function or an equation."""
