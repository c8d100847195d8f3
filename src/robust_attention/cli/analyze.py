"""The `analyze` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robust_attention.cli.arguments import parse_arguments, result_folder
from robust_attention.errors import UserError
from robust_attention.options import Count, require
from robust_attention.printing import aligned

if TYPE_CHECKING:
    from robust_attention.analysis.analyzed_model import AnalyzedModel
    from robust_attention.analysis.samples import Samples

_USAGE = """usage: robust-attention analyze CHECKPOINT [data=IMAGES|TEXT] [key=value ...]

Tests, head by head and with controls, whether a model's attention is kernel PCA. Writes analysis.json and
analysis.html. CHECKPOINT is a run, a checkpoint, an export, timm/<name> or hf/<name>.

  data=null       a folder of images, or a text file; null: the run's own validation data
  samples=16      images or passages, drawn by seed=0
  tokens=null     of a passage; null: the context of our models, and 128 for others
  layers=null     a list, counting from 0; null: all
  weights=raw     or ema
  plugins=[]      Python files that register your variants
  run_dir=null    null: runs/analysis/<model>-<hash>"""

_SETTINGS = {"data": None, "samples": 16, "seed": 0, "tokens": None, "layers": None, "weights": "raw"}


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, ["checkpoint"], _SETTINGS | {"plugins": [], "run_dir": None})
    if given["tokens"] is not None:
        require("tokens", given["tokens"], Count)
    settings = {key: given[key] for key in ("checkpoint", *_SETTINGS)}
    name = "-".join(Path(given["checkpoint"]).parts[-2:])
    file = result_folder(given["run_dir"], "analysis", name, settings) / "analysis.json"

    from robust_attention.analysis import tables
    from robust_attention.analysis.analyzed_model import load_analyzed_model
    from robust_attention.analysis.diagnosis import analyze
    from robust_attention.analysis.page import as_html
    from robust_attention.files import write_text
    from robust_attention.plugins.loading import load_plugins
    from robust_attention.runs.folder import write_versioned

    load_plugins(given["plugins"])
    analyzed = load_analyzed_model(given["checkpoint"], given["weights"], given["tokens"])
    data = _own_data(given["checkpoint"], analyzed) if given["data"] is None else str(given["data"])
    found = analyze(analyzed, data, **{key: given[key] for key in ("samples", "layers", "seed")})
    analysis: dict[str, Any] = {"checkpoint": given["checkpoint"], "settings": settings, **found}
    page = as_html(analysis)
    if analysis["shrinkage"]:
        for name in ("clean", "corrupted"):
            del analysis["shrinkage"][name]["pixels"]  # The page has the picture.
    write_versioned(file, analysis)
    write_text(file.with_suffix(".html"), page)

    print(f"{analysis['samples']} of {analysis['available']:,} samples; means over heads, with 95% intervals.\n")
    print(aligned(tables.score_rows(analysis)), aligned(tables.loss_rows(analysis)), sep="\n\n", end="\n\n")
    print(tables.failure_note(analysis))
    print(f"Each layer and head is in {file.with_suffix('.html')}, and in {file.name} beside it.")


def _own_data(checkpoint: str, analyzed: "AnalyzedModel") -> "Samples":
    from robust_attention.analysis.samples import Samples
    from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
    from robust_attention.tasks import task_class

    loaded = None if analyzed.model is None else LoadedCheckpoint.load(checkpoint)
    if loaded is None or "data" not in loaded.config:
        kind = "a folder of images" if analyzed.tokens is None else "a text file"
        raise UserError(f"{checkpoint} has no data of its own; add data=<{kind}>.")
    task, trained = loaded.run["task"], loaded.trained_data
    name = f"the run's validation data ({task})"
    try:
        validation = task_class(task).subject(loaded.model, trained, {}).data.validation()
    except UserError as error:
        raise UserError(f"The run's own data cannot be read, so add data=<path>. ({error})") from error
    if analyzed.tokens is None:
        return Samples.of_images(name, validation)
    return Samples.of_lines(name, validation.lines(), analyzed.tokens)
