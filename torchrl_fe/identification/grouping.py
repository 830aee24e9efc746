"""Groups of points: the nearest to each, and a few that stand for many."""

import torch
from torch import Tensor

NEAREST = 8

_TELLS = 0.15  # the correlation of a value with those of its neighbours
_SURE = 5.0  # standard errors of that


def around_the_held_out(points: Tensor, held_out: Tensor) -> Tensor:
    """The nearest of the other rows, since those that are near in time share their noise too. It compiles nothing."""
    points = (points - points.mean(0)).float()
    others = points[~held_out]
    return torch.cdist(points[held_out], others).topk(min(NEAREST, len(others)), largest=False).indices


def are_like_their_neighbours(
    values: Tensor, held_out: Tensor, around: Tensor, least: float = _TELLS
) -> Tensor:
    """For each column of `[n, k]`, by that correlation."""
    own, theirs = (each - each.mean(0) for each in (values[held_out], values[~held_out][around].mean(1)))
    correlations = (own * theirs).sum(0) / (own.norm(dim=0) * theirs.norm(dim=0) + 1e-300)
    return correlations > max(least, _SURE / max(1, len(around)) ** 0.5)


def representatives(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The means of so many groups, spread as widely as the points, and their shares.

    The group with the most scatter along an axis is split there.
    """
    spread, centre = torch.std_mean(points, 0, correction=0)
    groups = [(points - centre) / spread.where(spread > 0, 1)]
    while len(groups) < count:
        scatters = torch.stack([(group - group.mean(0)).square().sum(0) for group in groups])
        if scatters.max() < 1e-9:
            break
        widest, axis = divmod(int(scatters.argmax()), points.shape[1])
        group = groups.pop(widest)
        is_above = group[:, axis] > group[:, axis].mean()
        groups += [group[is_above], group[~is_above]]
    means = torch.stack([group.mean(0) for group in groups])
    shares = means.new_tensor([len(group) / len(points) for group in groups])
    kept_spread = (shares @ means.square()).sqrt()
    return centre + means * spread / kept_spread.clamp(min=0.5), shares
