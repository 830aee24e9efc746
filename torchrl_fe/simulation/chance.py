"""What noise and jumps add to one substep of a simulated path."""

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector, vector, where
from torchrl_fe.simulation.paths import Path
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

_OVERSHOOT = 0.5826  # -zeta(1/2) / sqrt(2 pi)
_NOISE, _BRIDGES, _JUMPS = range(3)  # the streams of a substep


def with_chance(
    problem: Problem, at: Inputs, length: Node, before: Path, flowed: Path, stream: Stream
) -> Path:
    """After the flow from `at.x` comes the noise, and then at most one jump."""
    path = _diffused(problem, at, length, flowed, stream) if problem.has_noise else flowed
    if problem.has_noise and problem.can_end:  # an end by noise comes halfway through the substep, on average
        halfway = path._replace(reward=(before.reward + path.reward) / 2, substeps=before.substeps + 0.5)
        path = where(path.stops, halfway, path)
    if not problem.jumps.is_given:
        return path
    rates, landings = problem.jumps.through(problem.jumps_from, at._replace(x=path.x))
    soonest = length
    landing = path.x
    for kind, rate in enumerate(rates):
        wait = stream.within(_JUMPS).exponential(kind) / rate.abs()  # a rate of -0.0 is none
        soonest, landing = where(wait < soonest, (wait, landings[kind]), (soonest, landing))
    x = problem.domain.confined(landing)
    touched_a_wall = path.touched_a_wall | problem.domain.passes("wall", landing)
    jumped = path._replace(x=x, stops=problem.is_terminal(x, t=at.t), touched_a_wall=touched_a_wall)
    return where(path.stops, path, jumped)


def _diffused(problem: Problem, at: Inputs, length: Node, flowed: Path, stream: Stream) -> Path:
    """A Gaussian leap, which bounces off walls."""
    domain = problem.domain
    spreads = problem.noise(*at) * length.sqrt()
    draws = vector(stream.within(_NOISE).normal(source) for source in range(spreads.shape[1]))
    free = flowed.x + spreads @ draws
    landing = domain.reflected(free)
    x = domain.confined(landing)
    flowed = flowed._replace(touched_a_wall=flowed.touched_a_wall | domain.passes("wall", free))
    path = flowed._replace(x=x)
    if domain.has_exits:
        path = _left_between(problem, at.x, path, (spreads * spreads).sum(1), stream.within(_BRIDGES))
    if problem.has_terminal_set:
        path = _touched_between(problem, at.t, path, spreads)
    crosses = domain.has_left(landing) | problem.is_terminal(x, t=at.t)
    return where(crosses, flowed._replace(stops=True, leap=landing - flowed.x), path)


def _left_between(problem: Problem, start: Vector, path: Path, variances: Vector, stream: Stream) -> Path:
    """A path between two points inside may still have touched an exit, with the chance that a Brownian bridge does."""
    for number, axis in enumerate(problem.domain.axes):
        for side, face in enumerate((axis.low, axis.high)):
            if axis.faces[side] == "exit":
                chance = (-2 * (start[number] - face) * (path.x[number] - face) / variances[number]).exp()
                on_the_face = path.x.copy()
                on_the_face[number] = face
                leaves = ~path.stops & (stream.uniform(2 * number + side) < chance)
                path = where(leaves, path._replace(x=on_the_face, stops=True), path)
    return path


def _touched_between(problem: Problem, t: Node, path: Path, spreads: Vector) -> Path:
    """Looking only now and then misses touches, as if the terminal set were further off by a known share of a leap.

    So it is brought that much nearer (Broadie, Glasserman and Kou 1997).
    """
    centre = path.x
    for offset in (*spreads.T, *-spreads.T):
        probe = problem.domain.confined(centre + _OVERSHOOT * offset)
        touches = ~path.stops & problem.is_terminal(probe, t=t)
        path = where(touches, path._replace(x=probe, stops=True), path)
    return path
