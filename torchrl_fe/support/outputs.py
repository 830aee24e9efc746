"""The one rule for writing: an output replaces only an unedited one of its own kind, whole or not at all."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FilePath = str | os.PathLike[str]

_WORKSPACE = ".torchrl_fe-unfinished-"


class FileKind(NamedTuple):
    """A kind of output: what to call it, which names suit it, and how to tell it by its contents."""

    noun: str
    suits_suffix: Callable[[str], bool]
    suggested_suffix: str
    is_in: Callable[[Path], bool]
    seal: Callable[[Path], None] = lambda path: None  # makes `is_in` true of a finished file


def as_path(path: FilePath, name: str = "path") -> Path:
    """A user's file name, in which `~` is the home folder."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name} must be the name of a file, got {path!r:.80}")
    return Path(os.path.expanduser(path))


def require_writable(path: FilePath, kind: FileKind) -> Path:
    """Where an output of this kind would go, if that loses nothing. Call it before long work too."""
    named = as_path(path)
    target = named.resolve()  # write through a link rather than over it
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if named.exists():
        _require_replaceable(named, kind)
    if not kind.suits_suffix(named.suffix.lower()):
        raise ValueError(f"{path} is not a name for {kind.noun}; end it in {kind.suggested_suffix}")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}, because {folder} is not a folder that may be written")
    return target


def _require_replaceable(path: Path, kind: FileKind) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        fault = "is not an ordinary file"
    elif not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        fault = "is read-only"
    elif status.st_size and not kind.is_in(path):
        fault = f"is not {kind.noun} that torchrl_fe wrote, or has been edited since"
    else:
        return
    raise ValueError(f"will not overwrite {path}, which {fault}; choose another name, or delete it")


@contextmanager
def replacing(path: FilePath, kind: FileKind) -> Iterator[Path]:
    """Yield a temporary name, whose file takes the place of `path` once it is whole and on the disk."""
    target = require_writable(path, kind)
    with workspace(target.parent) as folder:
        draft = folder / as_path(path).name
        yield draft
        kind.seal(draft)
        publish(draft, target)


def publish(draft: Path, target: Path) -> None:
    """Move a finished file out of a workspace, with the permissions of the file that it replaces."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    # The workspace shows the user's umask. Safetensors leaves a file that only its owner can read.
    draft.chmod(target.stat().st_mode if target.exists() else draft.parent.stat().st_mode & 0o666)
    draft.replace(target)


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A hidden folder for unfinished files. Those that killed writers left in `parent` are removed.

    A writer holds a lock, which the system releases when it dies.
    """
    from filelock import FileLock

    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_WORKSPACE}*.lock"):
        with suppress(OSError), FileLock(lock, timeout=0):  # a living writer makes this time out
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()
    lock = parent / f"{_WORKSPACE}{uuid.uuid4().hex}.lock"
    folder = lock.with_suffix("")
    try:
        with FileLock(lock):
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.unlink(missing_ok=True)
