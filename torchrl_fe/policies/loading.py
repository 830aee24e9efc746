"""Opens a saved policy of any kind."""

import os

from torchrl_fe.archives import read_archive
from torchrl_fe.checks import Device, as_device
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.voronoi import VoronoiPolicy

_KINDS: dict[str, type[Policy]] = {policy.kind: policy for policy in (VoronoiPolicy, MeshPolicy)}


def load(path: str | os.PathLike[str], device: Device = None, *, allowed: Allowed | None = None) -> Policy:
    """Read a policy that `policy.save` wrote, onto the CPU unless told otherwise. No code is run."""
    kind, tensors, contents = read_archive(path)
    if kind not in _KINDS:
        raise ValueError(
            f"{path} holds a {kind!r}, which does not open as a policy; a learner opens with fe.FERL.load"
        )
    policy = _KINDS[kind](tensors, contents["settings"], contents["report"])
    policy = policy if device is None else policy.to(as_device(device))
    return policy if allowed is None else policy.obeying(allowed)
