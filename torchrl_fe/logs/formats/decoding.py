"""The text of a file, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any

from torchrl_fe.logs.formats.stored import Refusal, reading
from torchrl_fe.support.memory import require_memory

# The bytes, their characters, and the parser's copies.
_MEMORY_PER_BYTE = 5
# Memory is checked after each block is unpacked.
_BLOCK = 1 << 24
# Recorded numbers shrink about tenfold. Without this bound, a few kB could take minutes to fill the memory.
_MOST_EXPANSION = 200
_ANY_EXPANSION_BELOW = 1 << 26
_LONE_CARRIAGE_RETURN = re.compile(rb"\r(?!\n)")


def _open_zip(packed: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(packed)
    # Finder adds hidden files, such as __MACOSX/._log.csv, to every archive.
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise Refusal(f"holds {len(members)} files, not one; unpack it and name the logs themselves")
    return archive.open(members[0])


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def read_as_utf8(path: Path) -> bytes:
    """The text of a file in UTF-8, Windows-1252 or UTF-16, without the NULs that may pad its end.

    Every line ends in LF or CRLF, except perhaps the last.
    """
    from bs4 import UnicodeDammit

    content = _read_bytes(path)
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding != "utf-8":
        content = (decoded.unicode_markup or "").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    if b"\r" in content:
        content = _LONE_CARRIAGE_RETURN.sub(b"\n", content)
    content, _, padding = content.partition(b"\0")
    if padding.strip(b"\0\r\n"):
        line = content.count(b"\n") + 1
        raise ValueError(
            f"{path}: line {line} holds NUL bytes, as after a power cut, or the file is not text; "
            "split the file there, or save it as UTF-8"
        )
    return content


def _read_bytes(path: Path) -> bytes:
    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "cpu", str(path), "use a part of the file")
    unpack = COMPRESSIONS.get(path.suffix.lower())
    if unpack is None:
        return path.read_bytes()
    subject = f"{path}: the compressed file"
    blocks: list[bytes] = []
    with path.open("rb") as packed:
        with reading(subject):
            unpacked = unpack(packed)
        with unpacked:
            while not blocks or blocks[-1]:
                with reading(subject):
                    blocks.append(unpacked.read(_BLOCK))
                size = sum(map(len, blocks))
                if size > max(_ANY_EXPANSION_BELOW, _MOST_EXPANSION * packed.tell()):
                    raise ValueError(
                        f"{subject} expands more than {_MOST_EXPANSION}-fold; if it is a log, unpack it first"
                    )
                require_memory(_MEMORY_PER_BYTE * size, "cpu", f"{path}, unpacked,", "use a part of the file")
    return b"".join(blocks)
