"""The README of an exported model: what it is, how to load it, and what was measured."""

import re
from collections.abc import Sequence
from typing import Any

from robust_attention.report.document import TextTable, protocol_note
from robust_attention.report.labels import column_titles
from robust_attention.report.writers import markdown_list, markdown_table, markdown_text
from robust_attention.runs.metrics import metric_of
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell


def model_card(
    run: dict[str, Any],
    weights: dict[str, Any],
    parameters: int,
    records: Sequence[Record],
    plugin: dict[str, str] | None,
    has_copy: bool = False,
) -> str:
    """`records` are those of exactly these weights."""
    step = f" at step {weights['step']:,} of {weights['total_steps']:,}" if "step" in weights else ""
    chosen = f", chosen by {weights['chosen_by']}" if weights["chosen_by"] else ""
    seed = "" if run["seed"] is None else f" of seed {run['seed']}"
    needs = ', plugins="path/to/plugin.py"' * bool(plugin)
    about = f"{parameters:,} parameters. These are the {weights['kind']} weights{seed}{step}{chosen}."
    if plugin:
        where = "Its copy in plugins/ is never run unasked: read it, and" if has_copy else "It is not included;"
        about += f" They need the plug-in {plugin['file']}, which is code. {where} pass it as plugins=."
    settings = [[key, spell(value)] for key, value in flatten(run["settings"]).items()]
    parts = [
        "---\nlibrary_name: robust-attention\n---",
        f"# {markdown_text(run['attention']['name'])} attention, trained on {markdown_text(run['task'])}",
        markdown_text(about),
        f'```python\nfrom robust_attention import load_model\n\nmodel = load_model("path/to/this/folder"{needs})\n```',
        *_results(list(map(_without_paths, records))),
        markdown_table(TextTable.of("Settings", ["setting", "value"], settings)),
    ]
    return "\n\n".join(parts) + "\n"


def _without_paths(record: Record) -> Record:
    """A plug-in's options are in its protocol, and a transfer attack's source in its notes."""
    protocol = dict(record["protocol"])
    if "plugin" in protocol:
        protocol["plugin"] = {
            key: value for key, value in protocol["plugin"].items() if not str(value).startswith(("/", "~"))
        }
    return record | {"protocol": protocol, "notes": [re.sub(r"(?<= )/.*/", "", note) for note in record["notes"]]}


def _results(records: Sequence[Record]) -> list[str]:
    if not records:
        return [
            "## Measured results",
            "None: these weights have not been scored. Run `eval` on them, and export again.",
        ]
    titles = column_titles(records)
    rows = [
        [
            f"{title}, partial" if record["partial"] else title,
            metric_of(record, name).title,
            f"{value:.2f}",
            f"{record['samples']:,}",
        ]
        for title, record in zip(titles, records, strict=True)
        for name, value in record["metrics"].items()
    ]
    notes = ["These are of one seed, so they have no interval. Built-in scores other than perplexity are in percent."]
    for title, record in zip(titles, records, strict=True):
        notes += [protocol_note(title, record), *(f"Warning, {title}: {text}" for text in record["warnings"])]
        if record["weights"]["chosen_on_scored_split"]:
            notes.append(f"{title}: the weights were chosen on this split, which flatters them.")
    table = TextTable.of("Measured results", ["score", "metric", "value", "samples"], rows)
    return [markdown_table(table), markdown_list(notes)]
