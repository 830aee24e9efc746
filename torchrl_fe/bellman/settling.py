"""How hard each pass searches an interval, and when the search has settled."""

from torch import Tensor

from torchrl_fe.bellman.search import LONGEST_STRIDE, Effort
from torchrl_fe.bellman.tolerance import Tolerance

_SEARCH_TOLERANCE = 100  # times the default one: a pass that moves no value by more has settled the search
_FAR = 100  # times that: values that have moved further may have another highest peak
_ROUGH_ROUNDS = 2


class Settling:
    """Passes are rough while the values still move far. The next one scans, and all from then on are thorough.

    Attributes:
        is_settled: whether the last pass changed next to nothing, and little has changed since a scan.
    """

    def __init__(self, tol: float | None) -> None:
        self.is_thorough = False
        self.is_settled = False
        self._tol = tol or 0.0
        self._precision = LONGEST_STRIDE
        self._before: Tensor | None = None
        self._at_the_scan: Tensor | None = None

    def effort(self, values: Tensor) -> Effort:
        """Of a pass from these values."""
        self._before = values
        if not self.is_thorough:
            self._precision /= 4
            return Effort(False, self._precision, _ROUGH_ROUNDS)
        scans = self._at_the_scan is None
        self._at_the_scan = values if scans else self._at_the_scan
        return Effort(scans)

    def note(self, values: Tensor, reward_size: float) -> None:
        """Those of the latest policy. They say something only if a pass has led to them."""
        before, self._before = self._before, None
        self.is_settled = False
        if before is None:
            return
        measure = Tolerance(None, 1.0, reward_size).measure
        moved = measure(values, (values - before).abs_())
        leeway = max(_SEARCH_TOLERANCE * moved.goal, self._tol)
        if self._at_the_scan is None:
            self.is_thorough = moved.excess <= _FAR * leeway
        elif moved.excess <= leeway:
            self.is_settled = measure(values, (values - self._at_the_scan).abs_()).excess <= _FAR * leeway
            self._at_the_scan = self._at_the_scan if self.is_settled else None
