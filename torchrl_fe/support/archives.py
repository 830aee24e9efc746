"""The file format: safetensors, with a version, a kind, JSON settings and a checksum. No code is stored."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.outputs import FileKind, FilePath, as_path, replacing

FORMAT = "torchrl_fe"
VERSION = 3  # the newest; a file is written in the oldest version that can hold it
LEARNER = "FERL learner"
CHECKPOINT = "checkpoint"

# Names that promise a log, a program, a picture or an export. Any other may hold an archive.
_OTHER_SUFFIXES = {
    *(".csv", ".tsv", ".txt", ".dat", ".log", ".json", ".jsonl", ".ndjson", ".xlsx", ".mat"),
    *(".parquet", ".pq", ".npz", ".npy", ".hdf5", ".h5", ".gz", ".bz2", ".xz", ".zip"),
    *(".py", ".toml", ".png", ".jpg", ".jpeg", ".svg", ".pdf", ".eps", ".onnx", ".c", ".h"),
    *(".xls", ".ods", ".yaml", ".yml", ".md", ".ipynb", ".html"),
}
_LONGEST_HEADER = 100_000_000  # the limit of safetensors


class Archive(NamedTuple):
    """What one file holds."""

    kind: str
    tensors: dict[str, Tensor]
    contents: dict[str, Any]


def _stored_kind(path: Path) -> str | None:
    """From the header alone, so that a file whose tensors are damaged can still be replaced."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _LONGEST_HEADER else b""
    try:
        metadata = json.loads(header)["__metadata__"]
        return str(json.loads(metadata["contents"])["kind"]) if metadata["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError):
        return None


def _file_kind(noun: str, includes: Callable[[str], bool]) -> FileKind:
    def is_in(path: Path) -> bool:
        kind = _stored_kind(path)
        return kind is not None and includes(kind)

    return FileKind(noun, lambda suffix: suffix not in _OTHER_SUFFIXES, ".safetensors", is_in)


POLICY_FILE = _file_kind("a policy", lambda kind: not kind.startswith((LEARNER, CHECKPOINT)))
LEARNER_FILE = _file_kind("a learner", lambda kind: kind == LEARNER)
CHECKPOINT_FILE = _file_kind("a checkpoint", lambda kind: kind.startswith(CHECKPOINT))


def checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    """A CRC-32 of some text and of named tensors."""
    total = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{list(tensor.shape)}{tensor.dtype}".encode(), total)
        total = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_archive(path: FilePath, file_kind: FileKind, archive: Archive, version: int = 1) -> None:
    """Write a file whole, over nothing but an earlier one of `file_kind`."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    stored = {name: tensor.cpu().contiguous() for name, tensor in archive.tensors.items()}
    text = json.dumps({"kind": archive.kind, **archive.contents})
    metadata = {"format": FORMAT, "version": str(version), "contents": text, "crc32": checksum(stored, text)}
    with replacing(path, file_kind) as draft:
        try:
            save_file(stored, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read_archive(path: FilePath) -> Archive:
    """What `write_archive` stored, on the CPU."""
    from safetensors import SafetensorError, safe_open

    path = as_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    require_memory(path.stat().st_size, "cpu", f"loading {path}", "use a larger machine")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} holds tensors, but torchrl_fe did not write it")
            if metadata.get("version") not in [str(number + 1) for number in range(VERSION)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')!r}, and this torchrl_fe reads "
                    f"up to version {VERSION}; upgrade torchrl_fe"
                )
            # Copies, because the tensors map a file that may be overwritten while they are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a file that torchrl_fe saved ({error})") from None
    text = metadata.get("contents", "")
    if checksum(tensors, text) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: its checksum does not match; restore it or fit again")
    contents = json.loads(text)
    return Archive(contents.pop("kind"), tensors, contents)


def looks_like_archive(path: Path) -> bool:
    """Whether a file is named as an archive, or is one."""
    return path.suffix == ".safetensors" or (path.is_file() and _stored_kind(path) is not None)
