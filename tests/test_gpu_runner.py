"""What `make test-gpu` does around its parts."""

from pathlib import Path

import pytest

from tests.commands import read
from tests.gpu import __main__ as runner


@pytest.mark.slow
@pytest.mark.long
def test_it_saves_each_result_goes_on_past_a_failure_and_skips_what_lacks_a_library(monkeypatch, tmp_path, capsys):
    Path("test_fails.py").write_text("def test_it():\n    assert False\n")
    summary = tmp_path / "summary.json"
    Path("test_passes.py").write_text(f"def test_it():\n    assert 'FAILED' in open({str(summary)!r}).read()\n")
    parts = {
        "kernels": runner.Part((), (str(tmp_path / "test_fails.py"),)),
        "main": runner.Part(("no_such_library",), (str(tmp_path / "test_fails.py"),)),
        "tasks": runner.Part(("torch",), (str(tmp_path / "test_passes.py"),)),
    }
    monkeypatch.setattr(runner, "PARTS", parts)
    runner.run_parts(list(parts), tmp_path, rehearse=True)
    results = [one["result"] for one in read(summary).values()]
    assert results == ["FAILED", "skipped: no_such_library is not installed", "passed"]
    assert "test_fails.py::test_it" in capsys.readouterr().out
