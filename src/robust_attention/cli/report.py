"""The `report` command."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError
from robust_attention.files import atomic_write
from robust_attention.options import Positive, require, require_choice
from robust_attention.version import CONF, group_choices

if TYPE_CHECKING:
    from robust_attention.report.document import Report
    from robust_attention.report.spec import TableSpec

log = logging.getLogger(__name__)

_FILES = {"markdown": "report.md", "csv": "report.csv", "seeds": "report-seeds.csv", "latex": "report.tex"}
_PLOTS = "report-plots"

_USAGE = """usage: robust-attention report RUNS ... [--table FILE] [--out FOLDER | --format FORMAT] [options]

Compares runs: prints a table, and writes it in every format. RUNS are run folders, folders that hold some, or globs.

  --table        a YAML file that chooses and names the rows and columns, or a shipped one:
                 {tables}
  --out          the folder to write to (default: report)
  --format       terminal, markdown, csv, latex, and without --table also seeds or html:
                 print this one format, and write nothing
  --differences  unpaired (default), or paired by seed
  --resolve      say how many seeds would find this difference (default: 1)

Without --table:
  --baseline     a row's label, a variant, key=value words or a run folder (default: symmetric, else softmax)
  --metrics      those to tabulate, such as top1,ece; the CSV files have all
  --rows         experiments (default), or seeds: a row for each seed, to compare one with another
  --against      plot the scores against this setting (default: each number that was swept)"""

_WITHOUT_TABLE = ("baseline", "metrics", "rows", "against")


def main(argv: Sequence[str]) -> None:
    usage = _USAGE.format(tables=", ".join(group_choices("table")))
    keys = ("table", "out", "format", "differences", "resolve", *_WITHOUT_TABLE)
    given = parse_arguments(argv, usage, [], dict.fromkeys(keys), rest="runs")
    if not given["runs"]:
        raise UserError(f"report needs RUNS; {usage.splitlines()[0]}")
    if given["format"] is not None and given["out"] is not None:
        raise UserError("--format prints, and writes nothing; leave --out out.")
    differences = require_choice("--differences", given["differences"] or "unpaired", ("unpaired", "paired"))
    resolve = 1 if given["resolve"] is None else require("--resolve", given["resolve"], Positive)
    shown, against = given["format"] or "terminal", given["against"]
    if given["table"] is None:
        require_choice("--format", shown, ["terminal", *_FILES, "html"])
        file = None
    else:
        if unused := [key for key in _WITHOUT_TABLE if given[key] is not None]:
            raise UserError(f"--{unused[0]} is not for --table, whose file chooses the rows and columns; leave it out.")
        require_choice("With --table, --format", shown, ("terminal", "markdown", "csv", "latex"))
        file = find_table(str(given["table"]))
    rows = require_choice("--rows", given["rows"] or "experiments", ("experiments", "seeds"))
    if against is not None and given["format"] not in (None, "html"):
        raise UserError(f"--against makes plots, and --format {shown} has none; leave one of them out.")

    from robust_attention.report.document import Report

    report = Report.of(
        given["runs"],
        None if file is None else read_table(file),
        given["baseline"],
        given["metrics"].split(",") if given["metrics"] else None,
        row_per_seed=rows == "seeds",
        paired=differences == "paired",
        resolve=resolve,
    )
    if against is not None:
        from robust_attention.report.plots import require_swept

        require_swept(report.tasks, against)
    print(_render(report, shown, against), end="", flush=True)
    if file is not None and shown != "terminal":  # A table for a paper does not show these.
        for text in [f"Left out: {text}" for text in report.left_out] + report.sections.get("Warnings", []):
            log.warning("%s", text)
    if given["format"] is None:
        folder = Path(str(given["out"] or "report")).expanduser()
        written = _write_plain(report, folder, against) if file is None else _write_table(report, folder, file.stem)
        print(f"\nWrote {', '.join(written)}")


def find_table(name: str) -> Path:
    shipped = group_choices("table")
    file = CONF / "table" / f"{name}.yaml" if name in shipped else Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"There is no table '{name}'; give a YAML file, or choose from {', '.join(shipped)}.")
    return file


def read_table(file: Path) -> "TableSpec":
    from robust_attention.config.files import read_plain_yaml
    from robust_attention.report.spec import TableSpec

    content = read_plain_yaml(file)
    try:
        return TableSpec.from_dict(content)
    except UserError as error:
        raise UserError(f"In {file}: {error}") from error


def _render(report: "Report", format: str, against: str | None = None) -> str:
    if format == "html":
        from robust_attention.report.page import as_page  # matplotlib takes a while to import.

        return as_page(report, against).html
    from robust_attention.report.latex import as_latex
    from robust_attention.report.writers import as_csv, as_markdown, as_seeds_csv, as_terminal

    writers = {
        "terminal": as_terminal,
        "markdown": as_markdown,
        "csv": as_csv,
        "seeds": as_seeds_csv,
        "latex": as_latex,
    }
    return writers[format](report)


def _write_plain(report: "Report", folder: Path, against: str | None) -> list[str]:
    from robust_attention.report.page import as_page

    page = as_page(report, against, with_pdfs=True)
    texts = {name: _render(report, format) for format, name in _FILES.items()} | {"report.html": page.html}
    written = _write(folder, texts) + _write_differences(report, folder, "report.png", f"{_PLOTS}/differences.pdf")
    return written + _write_plots(folder / _PLOTS, page.pdfs)


def _write_plots(folder: Path, pdfs: Mapping[str, bytes]) -> list[str]:
    from robust_attention.report.drawing import CREATOR

    _write(folder, pdfs)
    for file in folder.glob("*.pdf"):  # An earlier report's plot would pass for this one's.
        if file.name not in (*pdfs, "differences.pdf") and CREATOR.encode() in file.read_bytes():
            file.unlink()
    return [f"and {len(pdfs)} more plots in {folder}"] if pdfs else []


def _write_table(report: "Report", folder: Path, name: str) -> list[str]:
    from robust_attention.report.latex import latex_floats
    from robust_attention.report.page import pdfs_of

    stem = name if name.startswith("table") else f"table-{name}"  # A paper's own main.tex is safe.
    texts = dict(zip((f"{stem}.tex", f"{stem}-differences.tex"), latex_floats(report), strict=False))
    texts |= {f"{stem}.md": _render(report, "markdown"), f"{stem}.csv": _render(report, "csv")}
    (folder / f"{stem}-differences.tex").unlink(missing_ok=True)  # An earlier table's would pass for this one's.
    written = _write(folder, texts)
    written += _write_differences(report, folder, f"{stem}-differences.png", f"{stem}-differences.pdf")
    return written + _write_plots(folder / f"{stem}-plots", pdfs_of(report.tables[0]))


def _write_differences(report: "Report", folder: Path, png: str, pdf: str) -> list[str]:
    from robust_attention.report.difference_plot import difference_files

    if contents := difference_files(report.tables):
        return _write(folder, {png: contents["png"], pdf: contents["pdf"]})
    for name in (png, pdf):
        (folder / name).unlink(missing_ok=True)  # An earlier report's would pass for this one's.
    return []


def _write(folder: Path, contents: Mapping[str, str | bytes]) -> list[str]:
    for name, content in contents.items():
        with atomic_write(folder / name) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
    return [str(folder / name) for name in contents]
