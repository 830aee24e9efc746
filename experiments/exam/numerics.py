"""Arithmetic for the simulators, kept apart from the library's so that the two share no mistake."""


def runge_kutta(flow, z, *inputs, h):
    """The state after a classical fourth-order step of `flow(z, *inputs)`, with the inputs held."""
    a = flow(z, *inputs)
    b = flow(z + h / 2 * a, *inputs)
    c = flow(z + h / 2 * b, *inputs)
    return z + h / 6 * (a + 2 * b + 2 * c + flow(z + h * c, *inputs))


def quadratic(z, matrix):
    """z' matrix z, for each row of z."""
    return ((z @ matrix) * z).sum(-1)
