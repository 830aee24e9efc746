"""The files of a run, which are replaced together or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torchrl_fe.plots.figures import PICTURE_FILE
from torchrl_fe.support.archives import CHECKPOINT_FILE, POLICY_FILE
from torchrl_fe.support.outputs import FileKind, publish, require_writable, workspace
from torchrl_fe.support.seals import sealed_kind

POLICY = "policy.safetensors"
RECORD = "record.json"
_FIGURES = ("policy.png", "trajectories.png", "coverage.png", "learning.png", "check.png")
RECORD_FILE = sealed_kind("the record of a run", [".json"], ".json")
_KINDS = {POLICY: POLICY_FILE, RECORD: RECORD_FILE} | dict.fromkeys(_FIGURES, PICTURE_FILE)


def checkpoint_path(out: Path, key: str) -> Path:
    """Where the run that `key` stands for keeps its checkpoint."""
    return out / f"checkpoint-{key}.safetensors"


def require_room_for(out: Path, names: Sequence[str]) -> None:
    """Refuse a folder in which one of these names is taken by something else."""
    for name in names:
        require_writable(out / name, _KINDS[name])
    for name in set(names).intersection(_FIGURES).difference(_figures_of_last_run(out)):
        if (out / name).exists():
            raise ValueError(
                f"will not overwrite {out / name}, which no run drew; move it, or choose another --out"
            )


def _figures_of_last_run(out: Path) -> list[str]:
    """A picture of the user's own may have the same name and format as one of these."""
    record = out / RECORD
    if record.is_file() and RECORD_FILE.is_in(record):
        listed = record.read_text(encoding="utf-8").rpartition('"files"')[2]
        return [name for name in _FIGURES if f'{name}"' in listed]
    # A run that was killed while it moved its files in has left its policy, and no record.
    policy = out / POLICY
    return list(_FIGURES) if policy.is_file() and POLICY_FILE.is_in(policy) else []


@contextmanager
def replacing_together(out: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a folder to write `names` in. They then take the place of an earlier run's files and checkpoints.

    After a failure an earlier run is left whole. Where there is none, the policy is kept, as it may have been
    long in the making.
    """
    with workspace(out) as drafts:
        try:
            yield drafts
        except BaseException:
            if (drafts / POLICY).exists() and not any((out / name).exists() for name in _KINDS):
                publish(drafts / POLICY, out / POLICY)
            raise
        targets = {name: require_writable(out / name, _KINDS[name]) for name in names}
        # The old record goes first and the new one comes last, so a kill never leaves one beside the wrong policy.
        if RECORD in targets and targets[RECORD].exists():
            outdated = [out / name for name in _figures_of_last_run(out) if name not in names]
            targets[RECORD].unlink()
            _remove(outdated, PICTURE_FILE)
        for name in sorted(names, key=RECORD.__eq__):
            publish(drafts / name, targets[name])
    _remove(list(out.glob(checkpoint_path(out, "?" * 8).name)), CHECKPOINT_FILE)


def _remove(paths: list[Path], kind: FileKind) -> None:
    for path in paths:
        if path.is_file() and kind.is_in(path):
            path.unlink()
