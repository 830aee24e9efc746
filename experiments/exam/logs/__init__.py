"""Plants and their logs, on which the default learners meet a textbook design.

Each family draws a plant and a controller, logs them, fits a policy with default options, and scores everything in the
true plant, on the same starts and the same noise. The limits are in `marks`.
"""

from . import families

FAMILIES = (
    families.random_actions,
    families.detuned_with_dither,
    families.well_tuned,
    families.pi_with_set_points,
    families.pi_against_a_load,
    families.on_off,
    families.nonlinear_detuned,
    families.ferl_from_simulator,
    families.ferl_from_log,
)
