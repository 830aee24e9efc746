"""The work of a solve, counted from what was asked of it. Unlike its time, that is the same on any machine.

The unit is a corner of a simplex, or a stage of a step, in compiled code.
"""

from torchrl_fe.methods.on_mesh.scheme import Scheme, Settled

_INTEGRATING = 5
_UNTRACED = 2.5
_UNCOMPILED = 3  # times the work, for a step that is made by torch
_TRIES_IN_A_LAYER = 30  # for each number of an interval's action
_TRIES_FOR_EVER = 60
_UNDER_LIMITS = 5  # times as many, and each reads a clearance too
_SWEEP = 0.02  # for a corner of a stored row
_SWEEPS_FOR_A_CELL = 4
_TRIES_FOR_THE_SAFEST = 15
_READING_A_CLEARANCE = 0.3  # for a corner of a stored row


def work_of(scheme: Scheme, settled: Settled | None) -> float:
    """Within a factor of about three of its time."""
    mesh, model = scheme.mesh, scheme.models[0]
    corners = mesh.dimension + 1
    rows = mesh.size * len(scheme.models) * model.outcome_count * model.disturbance_count
    layers = scheme.steps or 1
    integrating = _INTEGRATING + scheme.substeps if scheme.substeps else 0
    of_a_step = (corners + integrating) * (_UNTRACED if scheme.is_untraced else 1)
    sweeps = scheme.steps or _SWEEPS_FOR_A_CELL * max(mesh.resolution)
    of_a_row = len(scheme.levels) * (
        of_a_step * (layers if scheme.is_timed else 1) + _SWEEP * corners * sweeps
    )
    settling_steps = settled.steps if settled and not scheme.caution.settled else 0
    layers_of_limits = 0 if scheme.limits is None else scheme.steps or settling_steps
    of_a_row += len(scheme.levels) * _READING_A_CLEARANCE * corners * layers_of_limits
    if scheme.interval is not None:
        searched_layers = layers_of_limits if settled is None or settled.was_searched else 1
        for_ever = _TRIES_FOR_EVER * (1 if scheme.limits is None else _UNDER_LIMITS)
        tries = (_TRIES_IN_A_LAYER * scheme.steps or for_ever) + _TRIES_FOR_THE_SAFEST * searched_layers
        is_compiled = scheme.judges[0].is_compiled
        of_a_row += scheme.levels.shape[1] * tries * of_a_step * (1 if is_compiled else _UNCOMPILED)
    return rows * of_a_row
