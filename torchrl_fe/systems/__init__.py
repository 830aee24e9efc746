"""Built-in systems. Each is a function that makes a `ControlProblem`, a `System` or a `SafetyProblem`."""

from torchrl_fe.systems.dubins import dubins_car
from torchrl_fe.systems.hill import car_on_the_hill, continuous_car_on_the_hill
from torchrl_fe.systems.safety import air3d, braking
from torchrl_fe.systems.simple import double_integrator, line
from torchrl_fe.systems.stocks import battery, inventory, savings
from torchrl_fe.systems.swing_up import cart_pole, pendulum

__all__ = [
    "air3d",
    "battery",
    "braking",
    "car_on_the_hill",
    "cart_pole",
    "continuous_car_on_the_hill",
    "double_integrator",
    "dubins_car",
    "inventory",
    "line",
    "pendulum",
    "savings",
]
