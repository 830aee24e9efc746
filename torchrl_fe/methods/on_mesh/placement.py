"""Places the ticks of a finer mesh where the last one's error was: where the values bend, and the runs go.

A step reads V with an error of about V'' w^2 along each axis, for cells of the width w. The sum of that along the runs
is least, for so many cells, if their density is as the cube root of how much V'' the runs meet there.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.ticks import Layout, Ticks, as_layout, respaced, spelled_out
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.on_mesh.accuracy import Attempt, value_sizes

MOST_CELLS = 1 << 14  # on an axis
_FEWEST_CELLS = 4
_PIECES = 14  # of an axis, in each of which the cells are even; a search of five steps then finds any
_EVEN_SHARE = 0.25  # of the cells, that are spread evenly for whatever the runs did not meet
_EVEN_SHARE_OF_HELD_ACTIONS = 0.8
_UNEVEN = 3.0  # times the mean, that one axis may have more or fewer cells than the others for its own sake
_CORE = 0.2  # of an axis, round a set point, beyond which the first cells grow with their distance from it
_FINE_CELLS = 256
_VISITS = 32  # of each run
_PROBES = 2048
_OF_PROBES = 0.1  # the weight of states from all over the mesh, beside that of the runs
_DIGITS = 2  # of the shares of the last mesh's cells, so that rounding in the values seldom moves a tick


class _Visits(NamedTuple):
    states: Tensor
    times: Tensor
    weights: Tensor


def first_layout(count: int, domain: Box, anchor: Tensor | None) -> Layout:
    """Even; or graded towards a set point, since runs spend most of their time there, and earn little."""
    layout = spelled_out(as_layout(_FINE_CELLS, domain), domain)
    for axis in domain.continuous if anchor is not None else ():
        assert anchor is not None
        ticks = np.array(layout[axis])
        away = np.abs((ticks[1:] + ticks[:-1]) / 2 - float(anchor[axis])) / (ticks[-1] - ticks[0])
        away = np.minimum(away, 1 - away) if domain.periodic[axis] else away
        layout[axis] = _knots(ticks, 1 / np.hypot(away, _CORE))
    return spelled_out(respaced(layout, domain, [count] * domain.dimension, anchor), domain)


def finer_layout(attempt: Attempt, finer: float, anchor: Tensor | None) -> Layout:
    """With about so many times the cells on each axis, on average."""
    law = attempt.policy.free_law
    assert isinstance(law, MeshLaw)
    mesh = law.mesh
    assert isinstance(mesh, KuhnMesh)
    visits = _visits(attempt, law, mesh)
    layout = list(mesh.layout)
    needs = {}
    # A listed action that is held for many cells leaves ripples in V, which only cells of the mean width smooth away.
    even_share = _EVEN_SHARE_OF_HELD_ACTIONS if law.steering is None and law.dt is not None else _EVEN_SHARE
    for axis in mesh.domain.continuous:
        ticks = mesh.ticks[axis].cpu().numpy()
        wanted = _cells_wanted(_bends_met(law, mesh, visits, axis), np.diff(ticks), even_share)
        needs[axis] = wanted.sum() ** 1.5  # the error of n cells is the cube of that sum over n^2
        layout[axis] = _knots(ticks, wanted)
    return spelled_out(respaced(layout, mesh.domain, _counts(mesh, needs, finer), anchor), mesh.domain)


def _visits(attempt: Attempt, law: MeshLaw, mesh: KuhnMesh) -> _Visits:
    """An error counts for a run by its discount, and against the size of what the run earns."""
    policy = attempt.policy
    sizes = value_sizes(policy)
    generator = torch.Generator().manual_seed(4)
    parts = []
    for check in attempt.checks:
        paths = mesh.domain.confined(check.paths.flatten(0, 1)).view_as(check.paths)
        times = check.dt * torch.arange(paths.shape[1] - 1).to(paths)
        counts = (paths.diff(dim=1) != 0).any(2)
        if law.handover is not None:
            counts &= ~law.handover.is_near(paths[:, :-1].flatten(0, 1)).view_as(counts)
        counts[:, 0] = True
        chances = (counts * policy.discount.after(times)).cpu()
        steps = torch.multinomial(chances, _VISITS, True, generator=generator).to(paths.device)
        weights = check.promised.isfinite() / sizes.of(check.promised) / steps.numel()
        states = paths.take_along_dim(steps[..., None], 1).flatten(0, 1)
        parts.append(_Visits(states, times[steps].flatten(), weights.repeat_interleave(_VISITS)))
    states = mesh.sample_by_cells(_PROBES, generator)
    weights = _OF_PROBES / _PROBES / sizes.of(law.finite_values(states, 0.0))
    parts.append(_Visits(states, torch.zeros_like(weights), weights))
    return _Visits(*map(torch.cat, zip(*parts, strict=True)))


def _bends_met(law: MeshLaw, mesh: KuhnMesh, visits: _Visits, axis: int) -> NDArray:
    """For each cell of an axis, the weighted sum of the sizes of V'' at the visits to it."""
    import scipy.ndimage  # slow to load, and not needed where cells are given

    ticks = mesh.ticks[axis]
    count = len(ticks) - 1
    cells = (torch.searchsorted(ticks, visits.states[:, axis].contiguous()) - 1).clamp(0, count - 1)
    sums = np.zeros(count)
    for middle in (cells.clamp(1, count - 1), (cells + 1).clamp(1, count - 1)):
        places = [ticks[middle + way] for way in (-1, 0, 1)]
        behind, here, ahead = (
            law.finite_values(visits.states.select_scatter(place, 1, axis), visits.times) for place in places
        )
        rise = (ahead - here) / (places[2] - places[1]) - (here - behind) / (places[1] - places[0])
        bends = (visits.weights * rise.abs() / (places[2] - places[0])).nan_to_num(0, 0, 0)
        sums += np.bincount(cells.cpu().numpy(), bends.cpu().numpy(), count)
    return scipy.ndimage.gaussian_filter1d(
        sums, 0.5 + count / 200, mode="wrap" if mesh.domain.periodic[axis] else "reflect"
    )


def _cells_wanted(bends: NDArray, widths: NDArray, even_share: float) -> NDArray:
    """In each of the last mesh's cells, but for a common factor."""
    wanted = np.cbrt(bends * widths**2)
    return (1 - even_share) * wanted + even_share * (wanted.sum() or 1e-100) * widths / widths.sum()


def _knots(ticks: NDArray, wanted: NDArray) -> Ticks:
    """Between which as many cells are wanted."""
    below = np.append(0, wanted.cumsum()) / wanted.sum()
    places = np.interp(np.linspace(0, 1, _PIECES + 1), below, np.arange(len(ticks))).round(_DIGITS)
    return Ticks(np.interp(np.unique(places), np.arange(len(ticks)), ticks).tolist())


def _counts(mesh: KuhnMesh, needs: dict[int, float], finer: float) -> list[int]:
    """In proportion to the needs, since the error is then least for the number of vertices."""
    shares = np.array(list(needs.values()))
    shares = np.log(shares.clip(shares.max() / _UNEVEN**2))
    vertices = math.prod(mesh.shape[axis] for axis in needs) * finer ** len(needs)
    counts = list(mesh.cells)
    left = sorted(zip(shares.tolist(), needs, strict=True))
    while (
        left
    ):  # from the least, so that an axis that must have more than its share takes them from the others
        mean = sum(share for share, _ in left) / len(left)
        wanted = math.exp(left[0][0] - mean) * vertices ** (1 / len(left))
        axis = left.pop(0)[1]
        counts[axis] = min(max(round(wanted) - 1, _FEWEST_CELLS), MOST_CELLS)
        vertices /= counts[axis] + 1
    return counts
