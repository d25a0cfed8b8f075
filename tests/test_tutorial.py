import re

from tests.support.public_interface import internal_uses
from tests.support.repository import ROOT

TUTORIAL = ROOT / "docs" / "new-backend.md"


def test_the_code_of_the_tutorial_runs_and_uses_only_the_public_interface(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    assert code.count("assert ") >= 3 and internal_uses(code) == []
    exec(code, {"__name__": "tutorial"})
