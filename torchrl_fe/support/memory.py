"""Refuses work that cannot fit, before anything is allocated."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

_ALWAYS_FITS = 1 << 26
# Estimates count what lasts. The chunk in hand, the threads' heaps and the compiler need this much beside it.
_MOST_SCRATCH = 1 << 29
_SCRATCH_PER_BYTE = 2
_LARGER_ON_A_GPU = 5  # whose chunks must fill it

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By the controller's name in the membership file: the limit, the usage, and the cache that can be dropped.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class TooLarge(ValueError):
    """The work would not fit in memory."""


def require_memory(needed: float, device: torch.device | str, work: str, remedy: str) -> None:
    """Raise unless `needed` bytes, and the scratch space that goes with them, are free."""
    larger = _LARGER_ON_A_GPU if torch.device(device).type == "cuda" else 1
    if needed <= _ALWAYS_FITS / larger:
        return
    needed += larger * min(_SCRATCH_PER_BYTE * needed, _MOST_SCRATCH)
    free, where = free_memory(torch.device(device))
    if needed > free:
        raise TooLarge(
            f"{work} needs about {needed / 1e9:,.1f} GB of memory, "
            f"but {max(free, 0) / 1e9:,.1f} GB are free {where}; {remedy}"
        )


def free_memory(device: torch.device) -> tuple[int, str]:
    """The bytes that this process can still take, and which limit decides that."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached, f"on {device}"
    import psutil

    rooms = [(int(psutil.virtual_memory().available), f"on {device}")]
    if sys.platform == "linux":
        rooms += [(room, "under this process's ulimit") for room in _room_under_ulimits()]
        rooms += [(room, "in this container") for room in _room_in_control_groups()]
    return min(rooms)


def _room_under_ulimits() -> Iterator[int]:
    import resource

    import psutil

    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - taken


def _room_in_control_groups() -> Iterator[int]:
    """A limit may be set on the process's own group or on any above it, in either version of cgroups."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = _CGROUPS / controller / level
            try:
                room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                counters = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
            yield room + int(counters.get(cache_key, 0))
