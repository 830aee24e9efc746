"""Anderson acceleration: guesses a fixed point from the last few steps towards it."""

import numpy as np
import torch
from torch import Tensor

MEMORY = 5


class Anderson:
    """Remembers the last `MEMORY` steps of an iteration on vectors `like` this one."""

    def __init__(self, like: Tensor) -> None:
        self._result_changes = like.new_empty(MEMORY, len(like))
        self._step_changes = like.new_empty(MEMORY, len(like))
        self._gram = np.zeros((MEMORY, MEMORY))
        self.forget()

    def forget(self) -> None:
        self._last: tuple[Tensor, Tensor] | None = None
        self._seen = 0

    def extrapolate(self, start: Tensor, result: Tensor) -> Tensor:
        """Where to start next, given that the iteration took `start` to `result`."""
        step = result - start
        last = self._last
        self._last = (result, step)
        if last is None:
            return result
        slot = self._seen % MEMORY
        self._seen += 1
        held = min(self._seen, MEMORY)
        torch.sub(result, last[0], out=self._result_changes[slot])
        torch.sub(step, last[1], out=self._step_changes[slot])
        changes = self._step_changes[:held]
        overlaps, targets = torch.stack([changes @ changes[slot], changes @ step]).cpu().numpy()
        self._gram[slot, :held] = self._gram[:held, slot] = overlaps
        gram = self._gram[:held, :held]
        sizes = np.sqrt(gram.diagonal())
        if not (np.isfinite(gram).all() and np.isfinite(targets).all() and sizes.all()):
            self.forget()
            return result
        scaled = gram / sizes / sizes[:, None] + 1e-12 * np.eye(held)
        blend = torch.from_numpy(np.linalg.solve(scaled, targets / sizes) / sizes).to(result.device)
        return torch.addmv(result, self._result_changes[:held].T, blend, alpha=-1)
