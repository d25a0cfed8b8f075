"""What skips where a tool is missing, and that CI notices."""

from tests.support.opencl_driver import why_no_opencl
from tests.support.process import run_python
from tests.support.repository import ROOT

TESTS = """
import os, pytest

def test_plain():
    assert "TOOL" not in os.environ, "it runs twice"

@pytest.mark.parametrize("name", ["a b"])
def test_declared(name):
    os.environ.get("TOOL") or pytest.skip("no tool")

def test_undeclared():
    os.environ["TOOL"]
"""


def test_ci_runs_each_test_once_and_notices_undeclared_tools_and_skips(tmp_path):
    def outcome(option, **variables):
        command = "-m", "pytest", "-q", "-p", "tests.support.skips", f"{option}={tmp_path}/skips", tmp_path
        isolated = {"CI": "true", "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        summary = run_python(*command, f"--rootdir={tmp_path}", **isolated, **variables).stdout
        return summary.splitlines()[-1].rpartition(" in ")[0]

    (tmp_path / "test_some.py").write_text(TESTS)
    assert outcome("--write-skips") == "1 failed, 1 passed, 1 skipped"
    assert outcome("--only-skips", TOOL="1") == "1 passed"
    assert outcome("--only-skips") == "1 failed"


def test_a_missing_opencl_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "none.icd"))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    assert "PoCL" in why_no_opencl.__wrapped__()
