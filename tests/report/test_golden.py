"""Both kinds of report, in every text format, against the files in `golden/`.

To accept a change, run this file with UPDATE_GOLDEN=1, and read the diff.
"""

import os
import re
from pathlib import Path

import pytest

from tests.commands import run
from tests.report.synthetic import write_study

GOLDEN = Path(__file__).parent / "golden"
FORMATS = {"txt": "terminal", "md": "markdown", "csv": "csv", "tex": "latex"}
ARGUMENTS = {
    **{f"report.{suffix}": ["--format", format] for suffix, format in FORMATS.items()},
    "report.html": ["--format", "html"],
    "report-seeds.csv": ["--format", "seeds"],
    **{f"table.{suffix}": ["--table", GOLDEN / "table.yaml", "--format", format] for suffix, format in FORMATS.items()},
}


def without_last_digits(text):
    """A CSV file has full precision, and the last digits of a quantile depend on SciPy's version."""
    return re.sub(r"\d+\.\d{10,}(e-\d+)?", lambda number: f"{float(number[0]):.7g}", text)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_report_is_as_stored(name):
    printed = run("report", write_study("runs"), *ARGUMENTS[name])
    printed = re.sub(r"base64,[\w+/=]+", "base64,", printed)  # The pictures depend on matplotlib's version.
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(printed, encoding="utf-8")
    assert without_last_digits(printed) == without_last_digits((GOLDEN / name).read_text(encoding="utf-8"))
