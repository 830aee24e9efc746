"""The bytes of a text file, compressed or not."""

from pathlib import Path

from torchrl_fe.logs.formats.stored import reading
from torchrl_fe.memory import require_memory

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_BLOCK = 1 << 24
# Recorded numbers shrink about tenfold. Without this bound, a few kB could take minutes to fill the memory.
_MOST_EXPANSION = 200
_ANY_EXPANSION_BELOW = 1 << 26


def read_bytes(path: Path, memory_per_byte: int) -> bytes:
    from pandas.io.common import get_handle  # type: ignore[import-not-found]

    require_memory(memory_per_byte * path.stat().st_size, "cpu", str(path), "use a part of the file")
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression is None:
        return path.read_bytes()
    subject = f"{path}: the compressed file"
    blocks: list[bytes] = []
    with path.open("rb") as packed:
        with reading(subject):
            handles = get_handle(packed, "rb", compression=compression, is_text=False)
        with handles:
            while not blocks or blocks[-1]:
                with reading(subject):
                    blocks.append(handles.handle.read(_BLOCK))
                size = sum(map(len, blocks))
                if size > max(_ANY_EXPANSION_BELOW, _MOST_EXPANSION * packed.tell()):
                    raise ValueError(
                        f"{subject} expands more than {_MOST_EXPANSION}-fold; if it is a log, unpack it first"
                    )
                require_memory(memory_per_byte * size, "cpu", f"{path}, unpacked,", "use a part of the file")
    return b"".join(blocks)
