"""The `report` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from robust_attention.errors import UserError
from robust_attention.files import atomic_write, write_text

_SUFFIXES = {"markdown": "md", "csv": "csv", "latex": "tex", "html": "html"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "robust-attention report", description="Compare runs: print a table, and write it in every format."
    )
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, folders that hold some, or globs")
    parser.add_argument(
        "--baseline",
        help="a row's label, a variant, key=value words or a run folder (default: symmetric, else softmax)",
    )
    parser.add_argument("--metrics", help="those to tabulate, such as top1,top5; the CSV file has all")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--out", type=Path, default=Path("report"), help="the folder to write to (default: report)")
    output.add_argument("--format", choices=["terminal", *_SUFFIXES], help="print this one format, and write nothing")
    return parser.parse_intermixed_args(argv)


def main(argv: Sequence[str]) -> None:
    options = _parse(argv)
    from robust_attention.report.document import Report
    from robust_attention.report.latex import as_latex
    from robust_attention.report.overview import as_png
    from robust_attention.report.page import as_html
    from robust_attention.report.plain_formats import as_csv, as_markdown, as_terminal

    writers = {
        "terminal": as_terminal,
        "markdown": as_markdown,
        "csv": as_csv,
        "latex": as_latex,
        "html": as_html,
    }
    report = Report.of(options.runs, options.baseline, options.metrics and options.metrics.split(","))
    print(writers[options.format or "terminal"](report), end="")
    if options.format is None:
        files = {options.out.expanduser() / f"report.{suffix}": name for name, suffix in _SUFFIXES.items()}
        for file, name in files.items():
            write_text(file, writers[name](report))
        written, picture = list(files), options.out.expanduser() / "report.png"
        if content := as_png(report):
            with atomic_write(picture) as stream:
                stream.write(content)
            written.append(picture)
        else:
            picture.unlink(missing_ok=True)  # An earlier report's would pass for this one's.
        print(f"\nWrote {', '.join(map(str, written))}")
