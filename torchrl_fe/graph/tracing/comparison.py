"""The last test of a trace: its kernel must give what the function itself does."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import REAL
from torchrl_fe.graph.tracing.refusals import VARIES, Untraceable, raised
from torchrl_fe.graph.tracing.replay import Recipe, Trace
from torchrl_fe.graph.trees import leaves, with_leaves

_CPU = torch.device("cpu")
_MOST_COPIED_ENTRIES = 1 << 18  # of tables on a GPU
_DOUBLE_ROUNDING = 2.0**-52
_SINGLE_ROUNDING = 2.0**-23
_RELATIVE_TOLERANCES = {_DOUBLE_ROUNDING: 1e-10, _SINGLE_ROUNDING: 1e-5}
_ROUNDINGS = 8  # by which one operation may differ from torch's

# Rows that differ by more are computed again, several times, with every rounding disturbed at random.
_MOST_DOUBTFUL_ROWS = 64
_SAMPLES = 32
_NOISE_COLUMNS = 61
_INEXACT = {"add", "sub", "mul", "div", "fma", "sqrt", "single", "sin", "cos", "exp", "expm1", "log", "log1p"}
_INEXACT |= {"tanh", "erf", "pow", "atan2"}


def require_agreement(trace: Trace, function: Callable[..., Sequence[Any]], examples: list[Tensor]) -> None:
    """Raise unless the two agree on every row that is not excluded, as far as rounding lets one tell."""
    recipe = trace.recipe
    expected = _eager_results(recipe, function, examples)
    elsewhere = [table for table in trace.tables if not table.is_cpu]
    device = elsewhere[0].device if sum(map(Tensor.numel, elsewhere)) > _MOST_COPIED_ENTRIES else _CPU
    given = [example.to(device) for example in examples]
    tables = [Whole(table.to(device)) for table in trace.tables]
    results, excluded = _kernel(recipe)(*given, *tables)
    found = _side_by_side(results)
    with np.errstate(all="ignore"):
        differs = ~_agree(recipe, found, expected) & ~excluded.cpu().numpy()[:, None]
        rows = differs.any(1).nonzero()[0]
        if not len(rows):
            return
        rows = rows[:: -(-len(rows) // _MOST_DOUBTFUL_ROWS)]
        samples = _disturbed_results(
            recipe, [each[torch.from_numpy(rows).to(device)] for each in given], tables
        )
        spread = _distance(samples, found[rows]).max(0)
        if (differs[rows] & (_distance(found[rows], expected[rows]) > _ROUNDINGS * spread)).any():
            raise Untraceable("gives other results than its trace")


@lru_cache(maxsize=128)
def _kernel(recipe: Recipe) -> Kernel:
    """The tables are arguments, so that the cache keeps none of them alive."""
    count = len(recipe.arguments)
    return Kernel(lambda *given: recipe.applied(given[:count], given[count:]))


def _eager_results(recipe: Recipe, function: Callable[..., Sequence[Any]], examples: list[Tensor]) -> Any:
    try:
        returned = function(*[each.clone(memory_format=torch.contiguous_format) for each in examples])
        results = [
            each if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in returned
        ]
    except Exception as error:
        raise raised(error) from error
    forms = [((len(examples[0]), *part.shape), part.dtype) for part in recipe.results]
    if [(result.shape, result.dtype) for result in results] != forms:
        raise Untraceable(VARIES)
    return _side_by_side(results)


def _side_by_side(results: Sequence[Tensor]) -> Any:
    """`[B, n]` of float64."""
    columns = [result.detach().cpu().numpy().reshape(len(result), -1) for result in results]
    return np.concatenate(columns, 1, dtype=np.float64)


def _distance(first: Any, second: Any) -> Any:
    """0 between NaNs and between equal infinities, and infinite between either and anything else."""
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    gaps = np.abs(first - second)
    return np.where(is_same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def _agree(recipe: Recipe, found: Any, expected: Any) -> Any:
    is_single = any(each.op == "single" for each in recipe.instructions)
    rounding = _SINGLE_ROUNDING if is_single else _DOUBLE_ROUNDING
    is_real = np.array([part.dtype.is_floating_point for part in recipe.results for _ in part.numbers], bool)
    sizes = np.where(np.isfinite(expected) & is_real, np.abs(expected), 0.0)
    near_zero = _ROUNDINGS * rounding * np.minimum(sizes.max(0), 1.0)
    return _distance(found, expected) <= _RELATIVE_TOLERANCES[rounding] * sizes + near_zero


def _disturbed_results(recipe: Recipe, rows: list[Tensor], tables: list[Whole]) -> Any:
    """`[samples, B, n]`. They spread widely where terms cancel, and on a jump."""

    def disturbed(noise: Any, *arguments: Any) -> Any:
        columns = itertools.cycle(noise)

        def shaken(node: Node, rounding: float) -> Node:
            return node * (1 + rounding * next(columns)) if node.kind is REAL else node

        def disturb(op: str, node: Node) -> Node:
            if op not in _INEXACT:
                return node
            return shaken(node, _SINGLE_ROUNDING if op == "single" else _DOUBLE_ROUNDING)

        given = []
        for part, argument in zip(recipe.arguments, arguments, strict=False):
            rounding = _SINGLE_ROUNDING if part.dtype == torch.float32 else _DOUBLE_ROUNDING
            given.append(with_leaves(argument, [shaken(node, rounding) for node in leaves(argument)]))
        return recipe.applied(given, arguments[len(rows) :], disturb)[0]

    count = len(rows[0])
    noise = np.random.default_rng(0).uniform(-_ROUNDINGS, _ROUNDINGS, (_SAMPLES * count, _NOISE_COLUMNS))
    repeated = [torch.cat([each] * _SAMPLES) for each in rows]
    results = Kernel(disturbed, "torch")(torch.from_numpy(noise).to(rows[0].device), *repeated, *tables)
    return _side_by_side(results).reshape(_SAMPLES, count, -1)
