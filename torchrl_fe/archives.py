"""The file format: safetensors, with a version, a kind, JSON settings and a checksum. No code is stored."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.memory import require_memory

FORMAT = "torchrl_fe"
VERSION = 1


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary file that takes the place of `path` only once it is whole and on the disk."""
    target = Path(path).resolve()  # write through a link rather than over it
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors leaves a file that only its owner can read
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{list(tensor.shape)}{tensor.dtype}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def write_archive(
    path: str | os.PathLike[str], kind: str, tensors: Mapping[str, Tensor], contents: Mapping[str, Any]
) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"kind": kind, **contents})
    metadata = {"format": FORMAT, "version": str(VERSION), "contents": text, "crc32": _checksum(stored, text)}
    with replacing(path) as partial:
        try:
            save_file(stored, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read_archive(path: str | os.PathLike[str]) -> tuple[str, dict[str, Tensor], dict[str, Any]]:
    """The kind, tensors and contents that `write_archive` stored."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} holds tensors, but torchrl_fe did not write it")
            if metadata.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')!r}, and this torchrl_fe reads "
                    f"version {VERSION}; upgrade torchrl_fe"
                )
            require_memory(Path(path).stat().st_size, "cpu", f"loading {path}", "use a larger machine")
            # Copies, because the tensors map a file that may be overwritten while they are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a file that torchrl_fe saved ({error})") from None
    text = metadata.get("contents", "")
    if _checksum(tensors, text) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: its checksum does not match; restore it or fit again")
    contents = json.loads(text)
    return contents.pop("kind"), tensors, contents


def looks_like_archive(path: Path) -> bool:
    """Whether a file is named, or begins, as safetensors are: a length of 8 bytes and then JSON."""
    if path.suffix == ".safetensors" or not path.is_file():
        return path.suffix == ".safetensors"
    with path.open("rb") as file:
        return file.read(10)[5:] == b'\0\0\0{"'
