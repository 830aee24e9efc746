"""Built-in systems. Each is a function that makes one."""

from torchrl_fe.systems.hill import car_on_the_hill

__all__ = ["car_on_the_hill"]
