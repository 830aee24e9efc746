"""The errors of its own that a caller may catch."""


class NotConverged(RuntimeError):
    """The solver could not prove that its values are within `tol` of the fixed point."""
