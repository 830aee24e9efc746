"""The laws that come from a log, in C: a Voronoi law and a clone."""

import math

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.export.c.forest import FAN, LEAF, build_forest
from torchrl_fe.export.c.source import LARGEST, Source, periods_or_zeros
from torchrl_fe.geometry.neighbours import NeighbourAverage
from torchrl_fe.kernels.averaging import SOFTENING, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.voronoi import EQUAL, VoronoiLaw
from torchrl_fe.models.predictors import Displacement

_FARTHEST = 1e13  # scaled units, whose squares add up to far less than `LARGEST`


def write_clone(source: Source, controller: Controller) -> None:
    """Only its network, since acting needs no values."""
    assert isinstance(controller.law, CloneLaw)
    imitation = controller.law.imitation
    network = imitation.network
    widths = [len(network.layers[0]) - 1, *(layer.shape[1] for layer in network.layers)]
    widest = max(*widths, len(controller.actions))
    _write_features(source, network.metric)
    source.define(
        WIDEST=widest,
        LAYERS=len(network.layers),
        IS_QUADRATIC=network.is_quadratic,
        GIVES_NUMBERS=imitation.limits is not None,
    )
    source.table("network_frame", network.frame)
    source.table("layer_widths", widths, "int16")
    source.table("network_weights", torch.cat([layer.flatten() for layer in network.layers]))
    if imitation.limits is not None:
        source.table("limits", imitation.limits)
    if not controller.is_continuous:
        source.table("listed", controller.actions)
    source.piece("network", 2 * widest)


def write_voronoi(source: Source, controller: Controller) -> None:
    """What belongs to a site or a node is stored in the order of its tree."""
    law = controller.law
    assert isinstance(law, VoronoiLaw)
    predictor = law.predictor
    sites = predictor.sites
    averages = {"sites": sites} | ({"nodes": predictor.nodes} if isinstance(predictor, Displacement) else {})
    orders = _write_search(source, averages)
    baseline = law.node_values[-1].nan_to_num(0, 0, 0).median()
    values = law.node_values - baseline
    steps = torch.stack(
        [predictor.steps.rewards + baseline * (predictor.steps.discounts - 1), predictor.steps.discounts], 1
    )
    count = len(controller.actions)
    dimension = sites.points.shape[1]
    local_numbers = count * (2 * source.constants["MOST_NEIGHBOURS"] + 4)
    if isinstance(predictor, Displacement):
        steps = torch.cat([steps, predictor.packed_steps[:, 2:]], 1)
        values = values[:, orders["nodes"]]
        _write_features(source, sites.metric)
        local_numbers += _write_trend(source, predictor.trend) + 4 * dimension + 3
    else:
        source.table("successors", predictor.steps.successors[orders["sites"]], "int32")
    source.table("site_steps", steps[orders["sites"]])
    source.table("node_values", values)
    source.table("listed", controller.actions)
    source.define(
        IS_DISPLACED=isinstance(predictor, Displacement),
        LAYERS=law.steps,
        VALUES_PER_LAYER=values.shape[1],
        STEPS_PER_TIME=law.steps / law.horizon if law.horizon else 0.0,
        FULL_COUNT=min(sites.averaging.neighbours, max(map(len, sites.neighbours.members()))),
        EQUAL=EQUAL * float(np.finfo(source.real).eps / np.finfo(float).eps),
        HAS_SUPPORT=math.isfinite(sites.averaging.support),
        SUPPORT=float(sites.averaging.support),
    )
    source.piece("voronoi", local_numbers)


def _write_search(source: Source, averages: dict[str, NeighbourAverage]) -> dict[str, Tensor]:
    """Gives the row in each lane of each forest."""
    metric = averages["sites"].metric
    weights = np.array(metric.weights)
    source.table("axis_weights", weights)
    source.table("axis_periods", periods_or_zeros(metric.periods))
    source.table("farthest", _FARTHEST / weights.clip(min=_FARTHEST / LARGEST * 10))
    if metric.wraps:
        source.table("circles", metric.periods)
    orders = {}
    levels = {}
    for name, average in averages.items():
        points = metric.wrap(average.points).cpu().numpy().astype(source.real)
        groups = [rows.cpu().numpy() for rows in average.neighbours.members()]
        forest = build_forest(points, weights, groups)
        source.table(f"{name}_boxes", forest.boxes)
        source.table(f"{name}_children", forest.children, "int32")
        source.table(f"{name}_points", points[forest.rows].transpose(0, 2, 1))
        source.table(f"{name}_rows", forest.rows, "int32")
        orders[name] = torch.from_numpy(forest.rows.ravel()).to(average.points.device)
        levels[name] = forest.levels
    source.define(
        FAN=FAN,
        LEAF=LEAF,
        NORM=0 if metric.norm == math.inf else int(metric.norm),
        WRAPS=metric.wraps,
        VISITED=LARGEST,
        MOST_LEVELS=max(levels.values()),
        MOST_NEIGHBOURS=max(average.averaging.neighbours for average in averages.values()),
    )
    source.piece("neighbours", len(weights) + (FAN + 1) * max(levels.values()) + FAN + LEAF)
    for name, average in averages.items():
        rule = average.averaging
        tables = [f"{name}_{part}" for part in ("boxes", "children", "points", "rows")]
        weighing = rule.neighbours, rule.uniform, SOFTENING * rule.spacing, rule.penalty / rule.spacing
        source.structs("forest", name, [[*tables, levels[name], *weighing]])
    return orders


def _write_features(source: Source, metric: Metric) -> None:
    periods = periods_or_zeros(metric.periods)
    source.define(FEATURES=len(periods) + np.count_nonzero(periods), TURN=math.tau)
    source.table("feature_periods", periods)
    source.piece("features")


def _write_trend(source: Source, trend: Trend) -> int:
    """Each product of two features stands once. Gives their number."""
    size = trend.frame.shape[1]
    coefficients = trend.coefficients.cpu().view(size, size, -1)
    first, second = torch.triu_indices(size, size)
    source.table(
        "trend", (coefficients[first, second] + coefficients[second, first] * (first != second)[:, None]).T
    )
    source.table("trend_frame", trend.frame.T)
    source.define(PRODUCTS=len(first))
    return len(first)
