"""Refuses work that cannot fit, before anything is allocated."""

import torch

_ALWAYS_FITS = 1 << 26


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return int(psutil.virtual_memory().available)


def require_memory(needed: float, device: torch.device | str, work: str, remedy: str) -> None:
    if needed > _ALWAYS_FITS and needed > (free := available_bytes(torch.device(device))):
        raise ValueError(
            f"{work} needs about {needed / 1e9:,.1f} GB of memory, "
            f"but {free / 1e9:,.1f} GB are free on {device}; {remedy}"
        )
