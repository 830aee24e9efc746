"""Hypothesis, for modules that also hold device tests. Without it only the tests that use it are lost."""

import importlib
from unittest.mock import Mock

__all__ = ["given", "st"]

try:
    from hypothesis import given
    from hypothesis import strategies as st
except ModuleNotFoundError:
    st = Mock()

    def given(**strategies):
        return lambda test: lambda: importlib.import_module("hypothesis")
