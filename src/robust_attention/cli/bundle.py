"""The `bundle` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robust_attention.cli.arguments import parse_arguments
from robust_attention.cli.report import find_table, read_table
from robust_attention.errors import UserError
from robust_attention.files import require_writable, visible_files
from robust_attention.options import as_list, require

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention bundle RUNS ... OUT [--table FILE] [weights=false]

Writes a small folder for a collaborator or a paper's supplement, from which report gives the same tables. It has each
run's settings, scores, plug-ins, versions and commands, and no path, user name, host name, commit or git remote.

  --table        a table file to put into it, or several as [main.yaml,appendix.yaml]
  weights=false  true adds each run's last weights, as export writes them"""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, [], {"table": None, "weights": False}, rest="folders")
    if len(given["folders"]) < 2:
        raise UserError(f"bundle needs RUNS and OUT; {_USAGE.splitlines()[0]}")
    patterns, out = given["folders"][:-1], Path(given["folders"][-1]).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir()) or out.samefile(".")):
        raise UserError(f"{out} exists; give a new folder as the last argument.")
    require_writable(out, "OUT")
    with_weights, names = require("weights", given["weights"], bool), given["table"] or ""
    if names.startswith("["):
        names = [name.strip() for name in names.strip("[]").split(",")]
    tables = [find_table(name) for name in as_list(names or [])]
    if len({file.name for file in tables}) < len(tables):
        raise UserError("Two table files have the same name; rename one.")

    from robust_attention.bundle.writing import write_bundle
    from robust_attention.report.document import Report
    from robust_attention.report.load import collect

    for file in tables:  # A table that these runs cannot fill is refused now.
        Report.of(patterns, read_table(file))
    runs, left_out = collect(patterns)
    for text in left_out:
        if not any(run.lost and text.startswith(f"{run.name}: ") for run in runs):
            log.warning("Left out: %s", text)
    changed = write_bundle(runs, tables, out, with_weights)
    size = sum(file.stat().st_size for file in visible_files(out))
    log.info("Wrote %s, with %d run(s) in %.1f MB.", out, len(runs), size / 1e6)
    if changed:
        log.warning("A path or a name was taken out of %s; check that each still works.", ", ".join(changed))
