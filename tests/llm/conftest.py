import json
import signal

import pytest
from click.testing import CliRunner

from samebits.cli import main


@pytest.fixture
def llm(tmp_path, monkeypatch):
    """Runs the command in this process, which has imported what it needs. Returns its JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMEBITS_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        done = CliRunner().invoke(main, ["llm", "--json", *map(str, arguments)])
        print(done.stderr)
        report = json.loads(done.stdout)
        assert done.exit_code == {"reproducible": 0, "diverges": 1, "inconclusive": 2}[report["verdict"]]
        return report

    return run
