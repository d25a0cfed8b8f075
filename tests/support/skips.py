"""A plugin of pytest that lets no skip go unnoticed in CI, unless the test needs a GPU.

CI runs all tests with the system's tools hidden and `--write-skips`, so one that uses a tool without
saying so fails. Then it runs the skipped ones with `--only-skips` and the tools, where a skip is a failure.
"""

import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--write-skips", metavar="FILE", help="add the skipped tests to this list")
    parser.addoption("--only-skips", metavar="FILE", help="run only the tests of such a list")


def _fail_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.skipped or item.get_closest_marker("gpu"):
        return report
    if path := item.config.getoption("--write-skips"):
        with open(item.config.invocation_params.dir / path, "a") as skips:
            skips.write(item.nodeid + "\n")
    else:
        _fail_in_ci(report)
    return report


def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--only-skips"):
        listed = set(Path(path).read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in listed]
        if unknown := listed - {item.nodeid for item in items}:
            raise pytest.UsageError(f"{path} lists tests that do not exist: {sorted(unknown)}")
