"""The `report` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from robust_attention.cli.arguments import parse_arguments
from robust_attention.core.validation import require_choice
from robust_attention.errors import UserError
from robust_attention.files import atomic_write, write_text

if TYPE_CHECKING:
    from robust_attention.report.document import Report

_SUFFIXES = {"markdown": "md", "csv": "csv", "latex": "tex", "html": "html"}


_USAGE = """usage: robust-attention report RUNS ... [--baseline ROW] [--metrics A,B] [--out FOLDER | --format FORMAT]

Compares runs: prints a table, and writes it in every format. RUNS are run folders, folders that hold some, or globs.

  --baseline   a row's label, a variant, key=value words or a run folder (default: symmetric, else softmax)
  --metrics    those to tabulate, such as top1,top5; the CSV file has all
  --out        the folder to write to (default: report)
  --format     terminal, markdown, csv, latex or html: print this one format, and write nothing"""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, [], dict.fromkeys(("baseline", "metrics", "out", "format")), rest="runs")
    if not given["runs"]:
        raise UserError(f"report needs RUNS; {_USAGE.splitlines()[0]}")
    if given["format"] is not None and given["out"] is not None:
        raise UserError("--format prints, and writes nothing; leave --out out.")
    shown = require_choice("--format", given["format"] or "terminal", ["terminal", *_SUFFIXES])
    from robust_attention.report.document import Report

    report = Report.of(given["runs"], given["baseline"], given["metrics"] and given["metrics"].split(","))
    print(_render(report, shown), end="", flush=True)
    if given["format"] is None:
        written = _write_all(report, Path(str(given["out"] or "report")).expanduser())
        print(f"\nWrote {', '.join(map(str, written))}")


def _render(report: "Report", format: str) -> str:
    if format == "html":
        from robust_attention.report.page import as_html  # matplotlib takes a while to import.

        return as_html(report)
    from robust_attention.report.latex import as_latex
    from robust_attention.report.plain_formats import as_csv, as_markdown, as_terminal

    return {"terminal": as_terminal, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}[format](report)


def _write_all(report: "Report", folder: Path) -> list[Path]:
    from robust_attention.report.overview import as_png

    files = {folder / f"report.{suffix}": format for format, suffix in _SUFFIXES.items()}
    for file, format in files.items():
        write_text(file, _render(report, format))
    picture, content = folder / "report.png", as_png(report)
    if not content:
        picture.unlink(missing_ok=True)  # An earlier report's would pass for this one's.
        return list(files)
    with atomic_write(picture) as stream:
        stream.write(content)
    return [*files, picture]
