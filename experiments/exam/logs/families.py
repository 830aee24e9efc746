"""Pairs each kind of log with a learner."""

import numpy as np
import torch

import torchrl_fe as fe

from .cases import (
    detuned_case,
    load_case,
    nonlinear_case,
    on_off_case,
    random_case,
    set_point_case,
    well_tuned_case,
)
from .marks import mark_against_log


def mark_default_fit(case):
    return mark_against_log(case, fe.fit_vrl(case.data))


def random_actions(seed):
    """A stable linear plant with 2 to 6 states and 1 or 2 inputs, logged under random continuous actions."""
    return mark_default_fit(random_case(seed))


def detuned_with_dither(seed):
    """A stable linear plant with 2 to 6 states, under a small part of the LQR gain, with a test signal added."""
    return mark_default_fit(detuned_case(seed))


def well_tuned(seed):
    """A linear plant with 2 to 6 states, unstable half the time, under nearly optimal LQR. Do no harm."""
    return mark_default_fit(well_tuned_case(seed))


def pi_with_set_points(seed):
    """One long run of 1 to 3 lags under a slow PI controller. The set point is logged; odd seeds have a dead time."""
    return mark_default_fit(set_point_case(seed))


def pi_against_a_load(seed):
    """One long run of two lags, held by PI against a drifting load.

    Odd seeds log the load; the optimum always sees it.
    """
    return mark_default_fit(load_case(seed))


def on_off(seed):
    """A heating element and a vessel, both measured, under a thermostat with hysteresis."""
    return mark_default_fit(on_off_case(seed))


def nonlinear_detuned(seed):
    """Tanks, a spring with a dead band or a van der Pol oscillator, under weak linear feedback with dither."""
    return mark_default_fit(nonlinear_case(seed))


def ferl_from_simulator(seed):
    """FERL on the step function of a nonlinear plant, against the weak controller that the plant now has."""
    case = nonlinear_case(seed, stream=7)
    plant, rng = case.plant, np.random.default_rng(seed)

    def step(x, u):
        z, u = plant.states_of(x.numpy()), plant.inputs_of(u)
        return (
            torch.as_tensor(plant.readings(plant.step(z, u, rng))),
            torch.as_tensor(-plant.cost(z, u)),
            False,
        )

    box = fe.Box(plant.readings(-1.5).tolist(), plant.readings(1.5).tolist(), "wall")
    actions = fe.Interval(plant.actions(-1).item(), plant.actions(1).item())
    policy = fe.learn_ferl(step, cells=48, total_steps=100_000, domain=box, actions=actions)
    return mark_against_log(case, policy, estimated=False)


def ferl_from_log(seed):
    """FERL on the log of a nonlinear plant whose actuator has five levels, under weak feedback with much dither."""
    case = nonlinear_case(seed, stream=8, levels=np.linspace(-1, 1, 5))
    return mark_against_log(case, fe.learn_ferl(case.data))
