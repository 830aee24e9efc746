"""A checksum at the end of a file, where its readers overlook it, shows that it is ours and has not been edited."""

import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torchrl_fe.support.outputs import FileKind


class _Form(NamedTuple):
    wrapped: Callable[[bytes], bytes]
    bytes_after: int = 0
    is_text: bool = False  # whose line ends an editor or git may change


def _png_chunk(words: bytes) -> bytes:
    typed = b"tEXtComment\0" + words
    return struct.pack(">I", len(typed) - 4) + typed + struct.pack(">I", zlib.crc32(typed))


_FORMS = {
    **dict.fromkeys((".c", ".h"), _Form(b"/* %s */\n".__mod__, is_text=True)),
    **dict.fromkeys((".pdf", ".eps", ".jpg", ".jpeg"), _Form(b"%% %s\n".__mod__)),
    ".svg": _Form(b"<!-- %s -->\n".__mod__, is_text=True),
    ".json": _Form(b',\n  "seal": "%s"'.__mod__, len(b"\n}\n"), is_text=True),
    ".png": _Form(_png_chunk, 12),  # before the chunk that ends it
    ".onnx": _Form(lambda words: b"\x32%c%s" % (len(words), words)),  # the model's doc_string
}


def sealed_kind(noun: str, suffixes: Sequence[str], suggested: str) -> FileKind:
    """A kind of output that is sealed as it is written."""
    return FileKind(noun, suffixes.__contains__, suggested, _is_sealed, _seal)


def _with_a_seal(content: bytes, form: _Form) -> bytes:
    end = len(content) - form.bytes_after
    seal = form.wrapped(
        b"torchrl_fe replaces this file only while its checksum is %08x" % zlib.crc32(content)
    )
    return content[:end] + seal + content[end:]


def _read(path: Path, form: _Form) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n") if form.is_text else path.read_bytes()


def _seal(path: Path) -> None:
    form = _FORMS[path.suffix.lower()]
    path.write_bytes(_with_a_seal(_read(path, form), form))


def _is_sealed(path: Path) -> bool:
    form = _FORMS.get(path.suffix.lower())
    if form is None:
        return False
    content = _read(path, form)
    end = len(content) - form.bytes_after
    return _with_a_seal(content[: end - len(_with_a_seal(b"", form))] + content[end:], form) == content
