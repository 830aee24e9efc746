"""Near-optimal controllers from logs, simulators and differential equations."""
