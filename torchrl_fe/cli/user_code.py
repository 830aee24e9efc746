"""Finds what a config or an option names, and calls it with the options given there."""

import inspect
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from torchrl_fe import systems
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.outputs import as_path

Result = TypeVar("Result")


def names_code(value: Any) -> TypeGuard[str]:
    """Whether a value is meant as `file.py:name`."""
    return isinstance(value, str) and (".py:" in value or value.endswith(".py"))


def find_object(reference: str, folder: Path) -> Any:
    """The object `name` in `file.py:name`. The user asks for that file to be run by naming it."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"{reference!r} must have the form file.py:name")
    path = folder / as_path(file)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f", line {lines[-1]}," if lines else ""
        raise ValueError(f"{path}{place} raised {type(error).__name__}: {error}") from error
    if name not in defined:
        raise ValueError(f"{path} does not define {name!r}")
    return defined[name]


def with_functions(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The options of `read_log`, with the function in place of a `reward` or `terminated` that names one."""
    found = {}
    for role in ("reward", "terminated"):
        reference = options.get(role)
        if names_code(reference):
            found[role] = find_object(reference, folder)
            if not callable(found[role]):
                raise ValueError(f"{reference} must be a function of (x, u, next_x)")
    return options | found


def call_with(
    function: Callable[..., Result], section: str, options: dict[str, Any], /, **fixed: Any
) -> Result:
    """Call `function`, turning a mistyped or missing option into a message."""
    signature = inspect.signature(function)
    try:
        signature.bind(**fixed, **options)
    except TypeError as error:
        known = ", ".join(name for name in signature.parameters if name not in fixed) or "none"
        raise ValueError(
            f"[{section}]: {str(error).rpartition('() ')[2]}; the options are: {known}"
        ) from None
    return function(**fixed, **options)


def optional_function(reference: str | None) -> Any:
    """What an option such as `--allowed` names, if it was given."""
    return None if reference is None else find_object(reference, Path())


def find_problem(
    key: str, name: str, folder: Path, options: dict[str, Any]
) -> ControlProblem | System | SafetyProblem:
    """A built-in one, or what `file.py:name` is or returns."""
    if ":" not in name and name not in systems.__all__:
        raise ValueError(f"{key} is {name!r}; use file.py:name or one of {', '.join(systems.__all__)}")
    found = find_object(name, folder) if ":" in name else getattr(systems, name)
    stated = call_with(found if callable(found) else lambda: found, "source.options", options)
    if not isinstance(stated, ControlProblem | System | SafetyProblem):
        raise ValueError(
            f"{name} must be a fe.ControlProblem, System or SafetyProblem, or a function that returns one"
        )
    return stated
