"""The `report` command."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError
from robust_attention.files import atomic_write
from robust_attention.options import require_choice, require_number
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
    resolve = 1 if given["resolve"] is None else require_number("--resolve", given["resolve"], "(0, inf)")
    make = _whole_report if given["table"] is None else _one_table
    written = make(
        given, Path(str(given["out"] or "report")).expanduser(), paired=differences == "paired", resolve=resolve
    )
    if written:
        print(f"\nWrote {', '.join(written)}")


def _whole_report(given: Mapping[str, Any], folder: Path, **options: Any) -> list[str]:
    shown = require_choice("--format", given["format"] or "terminal", ["terminal", *_FILES, "html"])
    per_seed = require_choice("--rows", given["rows"] or "experiments", ("experiments", "seeds")) == "seeds"
    if given["against"] is not None and given["format"] not in (None, "html"):
        raise UserError(f"--against makes plots, and --format {shown} has none; leave one of them out.")
    from robust_attention.report.document import Report
    from robust_attention.report.sweep_curves import require_swept

    metrics = given["metrics"] and given["metrics"].split(",")
    report = Report.of(
        given["runs"], given["baseline"], metrics, row_per_seed=per_seed, against=given["against"], **options
    )
    require_swept(report)
    print(_render(report, shown), end="", flush=True)
    return [] if given["format"] is not None else _write_report(report, folder)


def _render(report: "Report", format: str) -> str:
    if format == "html":
        from robust_attention.report.page import as_page  # matplotlib takes a while to import.

        return as_page(report).html
    from robust_attention.report.csv_formats import as_csv, as_seeds_csv
    from robust_attention.report.latex import as_latex
    from robust_attention.report.writers import as_markdown, as_terminal

    writers = {
        "terminal": as_terminal,
        "markdown": as_markdown,
        "csv": as_csv,
        "seeds": as_seeds_csv,
        "latex": as_latex,
    }
    return writers[format](report)


def _write_report(report: "Report", folder: Path) -> list[str]:
    from robust_attention.report.overview import overview_files
    from robust_attention.report.page import as_page
    from robust_attention.report.plots import CREATOR

    page = as_page(report, with_pdfs=True)
    texts = {name: _render(report, format) for format, name in _FILES.items()} | {"report.html": page.html}
    overview = overview_files({f"{comparison.task}: ": grid for comparison, grid in report.grids.items()})
    written = _write(folder, texts)
    written += _write_overview(folder, "report.png", f"{_PLOTS}/differences.pdf", overview)
    _write(folder / _PLOTS, page.pdfs)
    for file in (folder / _PLOTS).glob("*.pdf"):  # An earlier report's plot would pass for this one's.
        if file.name not in (*page.pdfs, "differences.pdf") and CREATOR.encode() in file.read_bytes():
            file.unlink()
    if page.pdfs:
        written.append(f"and {len(page.pdfs)} more plots in {folder / _PLOTS}")
    return written


def _one_table(given: Mapping[str, Any], folder: Path, **options: Any) -> list[str]:
    if unused := [key for key in _WITHOUT_TABLE if given[key] is not None]:
        raise UserError(f"--{unused[0]} is not for --table, whose file chooses the rows and columns; leave it out.")
    shown = require_choice(
        "With --table, --format", given["format"] or "terminal", ("terminal", "markdown", "csv", "latex")
    )
    file, spec = _read_table(str(given["table"]))
    from robust_attention.report import paper, paper_latex

    table = paper.PaperTable.of(given["runs"], spec, **options)
    writers = {"markdown": paper.as_markdown, "csv": paper.as_csv, "latex": paper_latex.as_latex}
    print(writers.get(shown, paper.as_terminal)(table), end="", flush=True)
    if shown != "terminal":
        checks = table.checks()
        for text in [f"Left out: {text}" for text in checks.get("Left out", [])] + checks.get("Warnings", []):
            log.warning("%s", text)
    if given["format"] is not None:
        return []
    from robust_attention.report.overview import overview_files

    stem = file.stem if file.stem.startswith("table") else f"table-{file.stem}"  # A paper's own main.tex is safe.
    texts = dict(zip((f"{stem}.tex", f"{stem}-differences.tex"), paper_latex.latex_fragments(table), strict=False))
    (folder / f"{stem}-differences.tex").unlink(missing_ok=True)  # An earlier table's would pass for this one's.
    written = _write(folder, texts | {f"{stem}.md": paper.as_markdown(table), f"{stem}.csv": paper.as_csv(table)})
    overview = overview_files({} if table.spec.baseline is None else {"": table.grid})
    return written + _write_overview(folder, f"{stem}-differences.png", f"{stem}-differences.pdf", overview)


def _read_table(name: str) -> tuple[Path, "TableSpec"]:
    from robust_attention.config.files import read_table_yaml
    from robust_attention.report.spec import TableSpec

    shipped = group_choices("table")
    file = CONF / "table" / f"{name}.yaml" if name in shipped else Path(name).expanduser()
    if not file.is_file():
        raise UserError(f"There is no table '{name}'; give a YAML file, or choose from {', '.join(shipped)}.")
    content = read_table_yaml(file)
    try:
        return file, TableSpec.from_dict(content)
    except UserError as error:
        raise UserError(f"In {file}: {error}") from error


def _write_overview(folder: Path, png: str, pdf: str, contents: Mapping[str, bytes]) -> list[str]:
    if contents:
        return _write(folder, {png: contents["png"], pdf: contents["pdf"]})
    for name in (png, pdf):
        (folder / name).unlink(missing_ok=True)  # An earlier report's would pass for this one's.
    return []


def _write(folder: Path, contents: Mapping[str, str | bytes]) -> list[str]:
    for name, content in contents.items():
        with atomic_write(folder / name) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
    return [str(folder / name) for name in contents]
