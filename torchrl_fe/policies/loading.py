"""Opens a saved policy of any kind."""

from typing import Any

from torch import Tensor

from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.networks import ClonePolicy, RiccatiPolicy
from torchrl_fe.policies.safety import Guarded, SafeSet
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.archives import read_archive
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.outputs import FilePath

_KINDS: dict[str, type[Policy]] = {
    policy.kind: policy for policy in (VoronoiPolicy, ClonePolicy, RiccatiPolicy, MeshPolicy, SafeSet)
}
# Settings that versions 1 and 2 kept only there.
_ONCE_IN_THE_REPORT = {
    MeshPolicy.kind: ("dt", "control_period"),
    SafeSet.kind: ("limit_units", "target_scale", "substeps", "sweeps"),
}


@ignoring_the_default_device
def load(path: FilePath, device: Device = None, *, allowed: Allowed | None = None) -> Policy:
    """Read a policy that `policy.save` wrote, onto the CPU unless told otherwise. No code is run."""
    kind, tensors, contents = read_archive(path)
    if kind not in (*_KINDS, Guarded.kind):
        raise ValueError(
            f"{path} holds a {kind!r}, which does not open as a policy; a learner opens with fe.FERL.load"
        )
    policy = _policy_from(kind, tensors, contents)
    policy = policy if device is None else policy.to(as_device(device))
    return policy if allowed is None else policy.obeying(allowed)


def _policy_from(kind: str, tensors: dict[str, Tensor], contents: dict[str, Any]) -> Any:
    if kind != Guarded.kind:
        report = contents["report"]
        moved = {
            name: report[name] for name in _ONCE_IN_THE_REPORT.get(kind, ()) if report.get(name) is not None
        }
        policy = _KINDS[kind](tensors, moved | contents["settings"], report)
        if not policy.settings.keys().isdisjoint(["action_bounds", "flow"]):
            policy.free_law  # noqa: B018  # which checks their graphs
        return policy

    def part(name: str) -> Any:
        own = {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
        return _policy_from(contents[name]["kind"], own, contents[name])

    settings = contents["settings"]
    return Guarded(part("safe"), part("inner"), settings["guard_period"], settings.get("is_listed", False))
