"""The one driver of long loops. It shows their progress, and writes and resumes their checkpoints."""

from torch import Tensor

from torchrl_fe.support.archives import Archive
from torchrl_fe.support.monitoring import monitored


class Iteration:
    """A loop, as a round of work and a stopping rule. One that reaches a cap raises `NotConverged`.

    Attributes:
        is_done: whether its stopping rule holds.
    """

    description: str
    is_done = False

    def advance(self) -> float:
        """Do one round, and give the share of the work that is done."""
        raise NotImplementedError

    def signature(self) -> Tensor:
        """`[n, columns]`: tells this work from any other. It is asked for only if there is a checkpoint."""
        raise NotImplementedError

    def state(self) -> Archive:
        """What `restore` needs."""
        raise NotImplementedError

    def restore(self, saved: Archive) -> None:
        """Go on from where the same work had come to."""
        raise NotImplementedError

    def run(self) -> None:
        with monitored(self.description, self.signature) as (saved, callback):
            if saved is not None:
                self.restore(saved)
            while not self.is_done:
                callback(self.advance(), self.state)
