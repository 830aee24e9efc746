"""Near-optimal controllers from logs, simulators and differential equations."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so a program pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
