"""The `inspect` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robust_attention.cli.arguments import parse_arguments, result_folder
from robust_attention.errors import UserError
from robust_attention.options import Count, CountOrZero, require
from robust_attention.printing import aligned

_USAGE = """usage: robust-attention inspect CHECKPOINT ... [attention=a,b] [suite=[...]] [key=value ...]

Runs several models on the same samples, on the CPU. Writes one page with each layer's statistics, whether RPC's sparse
part finds corrupted patches, and the samples that each model fixes or breaks against the first. Each figure is also a
PDF, and the numbers are CSV files. A CHECKPOINT is a run, a folder of runs, an export, timm/<name> or hf/<name>.

  attention=null      variants to put into each checkpoint, as in attention=softmax,rpc; attention.<option> as in eval
  suite=clean         further conditions, as in suite=[corruptions,pgd]; suites.<name>.<option> as in eval
  samples=64          images, sentences or windows of text, drawn by seed=0
  layer=-1            the one whose attention maps are shown; negative numbers count from the end
  block_output=false  true takes token similarity and effective rank of each block's output
  run_dir=null        null: runs/inspection/<model>-<hash>

data.root and the other data.* keys, weights and plugins are as in eval."""

_OWN = {"samples": 64, "seed": 0, "layer": -1, "block_output": False, "run_dir": None}
_OF_EVAL = ("attention", "suite", "suites", "data", "weights", "plugins")


def main(argv: Sequence[str]) -> None:
    overrides = [word for word in argv if "=" in word and word.partition("=")[0].partition(".")[0] in _OF_EVAL]
    given = parse_arguments([word for word in argv if word not in overrides], _USAGE, [], _OWN, rest="checkpoints")
    if not given["checkpoints"]:
        raise UserError(f"inspect needs a checkpoint; {_USAGE.splitlines()[0]}")
    kinds: dict[str, Any] = {"samples": Count, "seed": CountOrZero, "layer": int, "block_output": bool}
    options = {key: require(key, given[key], kind) for key, kind in kinds.items()}
    settings = {"checkpoints": given["checkpoints"], "overrides": overrides, **options}
    folder = result_folder(given["run_dir"], "inspection", Path(given["checkpoints"][0]).name, settings)

    from robust_attention.cli.sweeps import distinct_jobs
    from robust_attention.config.composing import compose
    from robust_attention.jobs.config import EvalConfig

    jobs = distinct_jobs(compose("eval", ["-m", "checkpoint=null", f"seed={given['seed']}", *overrides]))
    if any(job.config[key] != jobs[0].config[key] for job in jobs for key in _OF_EVAL[1:]):
        raise UserError("inspect takes several values only for attention; write others as a list, as in suite=[a,b].")
    configs = [EvalConfig.from_dict(job.config | {"checkpoint": given["checkpoints"]}) for job in jobs]

    from robust_attention.analysis.inspection import findings, page
    from robust_attention.files import atomic_write
    from robust_attention.jobs.inspect import load_models
    from robust_attention.runs.folder import write_versioned

    models, remarks = load_models(configs)
    depth = min(len(one.variants) for one in models)
    if not -depth <= given["layer"] < depth:
        raise UserError(f"layer is {given['layer']}; give one from 0 to {depth - 1}.")
    found = findings.inspect(models, **options)
    for name, content in page.as_files(found, remarks, given["block_output"]).items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
    write_versioned(folder / "inspection.json", {"settings": settings, "models": found.models})
    for rows in filter(None, (page.sparse_rows(found), page.change_rows(found))):
        print(f"\n{aligned(rows)}")
    print(f"\nThe page is {folder / 'inspection.html'}. The numbers are beside it, and the PDFs in figures/.")
