"""Writes reference.md from the signatures and docstrings of the public names."""

import inspect
import re
from pathlib import Path

import torchrl_fe as fe

PAGE = Path(__file__).with_name("reference.md")
# Public for the sake of other modules of the package, and not for users.
INTERNAL = {
    "sample_by_cells",
    *("absorb", "present_policy", "state", "restore", "segments_per_update"),
    *("decide", "expired", "law", "free_law", "predictor", "from_law", "extra_repr"),
    *("archive", "controller", "filter_for", "as_proposed", "as_problem", "is_traceable", "traced_law"),
    *("confined", "held", "reflected", "passes", "has_left", "pushes_on", "holds", "displacement"),
    *("drawn", "some_states", "rounded", "corners_in_a_row", "over", "ends_at", "stored_bounds", "scanned"),
    *("locate", "read", "exact", "nearest_vertex", "credit", "simplex_along", "crossing_time"),
    *("greatest_nearby", "finest", "widest", "widths_at", "with_counts", "at_shares", "with_law", "through"),
    *("around", "periodic", "open_axes", "continuous", "room_to_limits", "from_critic", "resolution"),
    *("finer", "limits", "spacing", "places", "nearest_levels", "between_levels", "mask", "action_limits"),
    *("acting_by", "is_timed", "period_for", "chances", "draw", "timed_functions", "require_plain"),
}
_SECTION = re.compile(r"^(Args|Attributes):\n((?:    .*\n?)+)", re.M)


def signature(function):
    """Without annotations, which the docstrings put more plainly."""
    parameters = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(kept)))


def as_markdown(docstring):
    def as_list(section):
        entries = re.findall(r"^    (\S[^:]*): (.*(?:\n {8}.*)*)", section[2], re.M)
        return "".join(f"- `{name}`: {' '.join(text.split())}\n" for name, text in entries)

    return _SECTION.sub(as_list, docstring).strip()


def entry(level, name, value):
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    call = "" if isinstance(value, property) or is_error else f"`{name}{signature(value)}`\n\n"
    return f"{'#' * level} {name}\n\n{call}{as_markdown(inspect.getdoc(value))}\n"


def members(kind):
    """The documented methods and properties that no other public class already lists."""
    others = [getattr(fe, name) for name in fe.__all__]
    for owner in kind.__mro__:
        if owner is not kind and (owner in others or not owner.__module__.startswith("torchrl_fe")):
            break
        for name in vars(owner):
            value = getattr(kind, name)
            is_code = inspect.isroutine(value) or isinstance(value, property)
            if is_code and not name.startswith("_") and name not in INTERNAL and value.__doc__:
                yield name, value


def reference():
    parts = [
        "# API reference\n\nMade from the docstrings by `make reference`. All names are in `torchrl_fe`.\n"
    ]
    for name in sorted(fe.__all__, key=str.lower):
        value = getattr(fe, name)
        if inspect.ismodule(value):
            parts += [entry(2, f"{name}.{each}", getattr(value, each)) for each in value.__all__]
        elif callable(value):
            parts.append(entry(2, name, value))
        if inspect.isclass(value):
            parts += [entry(3, f"{name}.{member}", each) for member, each in members(value)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
