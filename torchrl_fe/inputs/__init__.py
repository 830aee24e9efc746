"""What the user brings: logs, equations and environments."""
