"""Why a function has no graph. Each reason reads after the function's name."""

MOST_OPERATIONS = 3000  # for one row; beyond that, a kernel gains little on torch

TOO_LARGE = f"takes more than {MOST_OPERATIONS:,} operations"
TO_PYTHON = "turns a tensor into a Python number or truth"
SHAPED_BY_DATA = "makes a tensor whose shape depends on the data"
RANDOM = "draws random numbers"
TO_PLAIN_ARRAY = (
    "turns an array into Python numbers or truths, or copies it into a plain one such as np.zeros makes"
)
CHANGES_A_VARIABLE = "changes a variable in every call"
MIXES_ROWS = "mixes the rows of a batch"
VARIES = "does not do the same to every row in every call"


class Untraceable(Exception):
    """A function must be called as it is. The message is the reason."""


class KeepsState(Untraceable):
    """A function reads what an earlier call made of its arguments."""

    def __init__(self, reason: str = "keeps state from one call to the next") -> None:
        super().__init__(reason)


def no_rule(name: str) -> Untraceable:
    """The refusal of an operation that the tracer does not know."""
    return Untraceable(f"uses {name}, which has no rule")


def raised(error: Exception) -> Untraceable:
    """The refusal of a function that failed."""
    first_line = str(error).partition("\n")[0]
    refusal = Untraceable(f"raises {type(error).__name__} when it is traced ({first_line:.100})")
    refusal.__cause__ = error
    return refusal
