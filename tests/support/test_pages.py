from pathlib import Path

import pytest
import torch

from torchrl_fe.support.pages import on_huge_pages


def flags_at(address):
    is_inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if "-" in first:
            low, high = (int(end, 16) for end in first.split("-"))
            is_inside = low <= address < high
        elif is_inside and first == "VmFlags:":
            return rest


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_a_large_tensor_asks_for_huge_pages():
    tensor = on_huge_pages(torch.empty(1 << 27, dtype=torch.uint8))
    assert "hg" in flags_at(tensor.data_ptr() + tensor.nbytes // 2)
