"""Compares traces with eager code, on rows that they never saw."""

import itertools
import math
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from unittest.mock import patch

import numpy as np
import torch
from graph.runners import uniform

from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.graph.tracing import Untraceable
from torchrl_fe.graph.tracing.rules import RULES
from torchrl_fe.graph.tracing.rules.translations import TRANSLATIONS
from torchrl_fe.graph.tracing.trials import record

SEEN = 5  # the first rows, on which a function is traced
ORDINARY = 25  # the first rows, of which none may be excluded
_TRAPPING = [(-(2**63), -1), (-(2**31), -1)]  # torch's own division of these ends the process
_MOST_NODES = 1500  # in one kernel, since compiling takes longer than in proportion


def edges_of(dtype):
    if dtype == torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        small = (0, 1, -1, 2, -2, 3, -3, 7, -7, 31, 63, 64)
        return [low, low + 1, high // 2 + 1, high - 1, high, *(each for each in small if each > low)]
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny / 8, limits.tiny, 1e-9, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 30.0, 1e3, 1e15]
    sizes += [limits.max / 4, math.inf]
    return [*sizes, *(-size for size in sizes), math.nan]


def ordinary(*shape, dtype=torch.float64, low=1, high=5):
    """`[ORDINARY, *shape]`, between the two ends."""
    numbers = uniform(ORDINARY, *shape, low=low, high=high)
    return numbers > (low + high) / 2 if dtype == torch.bool else numbers.to(dtype)


def pairs(first, second=None):
    """Columns `a` and `b`, which after the ordinary rows hold each pair of edge values."""
    dtypes = (first, second or first)
    rows = [row for row in itertools.product(*map(edges_of, dtypes)) if row not in _TRAPPING]
    columns = zip(*rows, strict=True)
    return {
        name: torch.cat([ordinary(2, dtype=dtype)[:, place], torch.tensor(column, dtype=dtype)])
        for place, (name, dtype, column) in enumerate(zip("ab", dtypes, columns, strict=True))
    }


def drawn(values, *shape, dtype=torch.float64, low=1, high=5):
    """Ordinary rows, and then rows of those values."""
    places = uniform(400, *shape, low=0, high=len(values)).long()
    return torch.cat(
        [ordinary(*shape, dtype=dtype, low=low, high=high), torch.tensor(values, dtype=dtype)[places]]
    )


@dataclass(eq=False)
class Cases:
    """Expressions in some named columns. Semicolons or lines part them."""

    source: str
    columns: dict
    names: dict = field(default_factory=dict)  # whatever else they use
    roundings: float = 0  # by which a result may differ
    least_size: float = 0  # that those are relative to, where terms cancel
    receive: Callable = lambda column: column  # what they get for each column
    reached: set = field(default_factory=set)  # the rules that tracing has used

    @cached_property
    def functions(self):
        names = {**vars(math), "torch": torch, "F": torch.nn.functional, "np": np, **self.names}
        expressions = filter(None, map(str.strip, self.source.replace("\n", ";").split(";")))
        return {
            each: self._on_columns(eval(f"lambda {', '.join(self.columns)}: {each}", names))
            for each in expressions
        }

    @cached_property
    def traces(self):
        def noting(name, rule):
            return lambda *arguments, **options: self.reached.add(name) or rule(*arguments, **options)

        def traced(function):
            try:
                return record(function, [column[:SEEN] for column in self.columns.values()])
            except Untraceable as refusal:
                return refusal

        def watched(rules):
            return patch.dict(rules, {name: noting(name, rule) for name, rule in rules.items()})

        with watched(RULES), watched(TRANSLATIONS), _quietly():
            return {expression: traced(function) for expression, function in self.functions.items()}

    def faults(self):
        """What is wrong, by expression."""
        faults = {name: str(each) for name, each in self.traces.items() if isinstance(each, Untraceable)}
        traces = {name: each for name, each in self.traces.items() if name not in faults}
        sizes = itertools.accumulate(each.size for each in traces.values())
        for _, batch in itertools.groupby(
            zip(traces, sizes, strict=True), lambda pair: pair[1] // _MOST_NODES
        ):
            names = [name for name, _ in batch]
            answers = run([traces[name] for name in names], *self.columns.values())
            faults |= {name: self._fault(name, *answer) for name, answer in zip(names, answers, strict=True)}
        return {name: fault for name, fault in faults.items() if fault}

    def _on_columns(self, function):
        def on_columns(*columns):
            found = function(*[self.receive(column) for column in columns])
            return tuple(found) if isinstance(found, tuple) else (found,)

        return on_columns

    def _fault(self, expression, results, excluded):
        if excluded[:ORDINARY].any():
            return "excludes an ordinary row"
        rows = [column[~excluded] for column in self.columns.values()]
        # On some processors oneDNN's gelu of infinity is NaN, where torch's own is not.
        with _quietly(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expected = self.functions[expression](*[each.clone() for each in rows])
        for part, found, wanted in zip(
            self.traces[expression].recipe.results, results, expected, strict=True
        ):
            found = found[~excluded]
            wanted = wanted if isinstance(wanted, torch.Tensor) else torch.from_numpy(wanted.copy())
            if (part.dtype, found.shape) != (wanted.dtype, wanted.shape):
                return f"gives {part.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
            for row in self._differs(found, wanted).reshape(len(found), -1).any(1).nonzero()[:1, 0]:
                given = [each[row].tolist() for each in rows]
                return f"gives {found[row].tolist()}, not {wanted[row].tolist()}, for {given}"
        return None

    def _differs(self, found, wanted):
        if not wanted.is_floating_point():
            return found != wanted
        limits = torch.finfo(wanted.dtype)
        tolerance = self.roundings * limits.eps
        floor = tolerance * max(self.least_size, limits.tiny)
        is_close = torch.isclose(found, wanted.double(), rtol=tolerance, atol=floor, equal_nan=True)
        is_held_by_its_type = (found == found.to(wanted.dtype)) | found.isnan()
        return ~(is_close & is_held_by_its_type)


def run(traces, *columns):
    """The results of each trace, and the rows that it excludes."""
    return Kernel(lambda *nodes: [each.applied(nodes) for each in traces], "numba")(*columns)


@contextmanager
def _quietly():
    """NumPy warns of overflow, and torch of NumPy."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def test_a_wrong_rule_and_a_refusal_are_faults():
    cases = Cases("a + b; a.minimum(b); a.lgamma()", pairs(torch.float64))
    with patch.dict(RULES, minimum=RULES["fmin"]):
        assert set(cases.faults()) == {"a.minimum(b)", "a.lgamma()"}
