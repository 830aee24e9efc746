"""A pytest plugin, `-p skip_missing`: what imports a package that is not installed is skipped, and does not fail.

It is for a machine where nothing can be installed. Elsewhere a missing package is a fault.
"""

import pytest
from harness import missing_package


def _skipped_if_missing(report, call, path):
    package = call.excinfo and missing_package(call.excinfo.value)
    if package:
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"Skipped: needs {package}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skipped_if_missing(report, report.call, collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skipped_if_missing((yield), call, item.path)
