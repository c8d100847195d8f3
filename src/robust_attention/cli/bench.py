"""The `bench` command."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError

_USAGE = """usage: robust-attention bench [PART ...] [key=value ...]

Times implementations in turns on one device, after checking that they agree. Writes the figures as JSON, and a plot.

  operator     RPC beside the published loop, that loop compiled, and one library call, at the tasks' shapes;
               on a GPU also in float32 and TF32
  scaling      the same, from 128 to 16,384 tokens
  fourier      Fourier attention beside its compiled reference
  step         the training step of every variant and task, beside the published style and timm
  pipeline     the input pipelines alone
  train        train.py from JPEGs and from prepared data, beside bare loops
  eval         a cell of ImageNet-C, beside a plain loop
  startup      --help, and an unknown key
  adversarial  the step with 1, 2 and 5 attack steps, beside the plain one; only when named
  cpu          CPU time on one thread: loading, the corruption generators and a sweep's scoring; only when named
  cpu_rpc      the same for RPC and its training step, in float32 and bfloat16; only when named
  pgd          suite=pgd beside Foolbox's PGD on your checkpoints: time, and the accuracy left; only when named
  cascade      suite=cascade beside standard AutoAttack and PGD, likewise
  schedules    the kernels with other tiles and schedules; only when named
  registers    what the kernels take of sm_80 and sm_90; needs no GPU; only when named

  size=auto       full on a GPU; small, with smaller batches and up to 4,096 tokens, on a CPU; or smoke
  compile=auto    as in train; false also leaves the compiled operators out
  workers=auto    as data.workers in train
  rounds=null     how often each implementation is timed; by default 7 at full size
  tasks=null      some of [images,scenes,text], for operator, fourier, step and schedules
  variants=null   those whose step is timed, as [rpc,symmetric]
  plugins=null    files with variants of your own, whose step is then timed too
  scenes=null     a folder of ADE20K's images for cpu, in place of made-up ones
  images=null     a folder of your JPEGs, in place of made-up ones; for pgd and cascade, as data.root in eval
  checkpoints=null  the image classifiers that pgd and cascade attack, within eps=4/255 and on samples=100 images
  out=runs/bench/<time>.json
  show=null       a JSON file to print and draw again, in place of timing; PART may then be any comparison's key"""

_NULL_BY_DEFAULT = ("rounds", "tasks", "variants", "images", "scenes", "plugins", "checkpoints", "eps", "samples")


def main(argv: Sequence[str]) -> None:
    timing = dict.fromkeys(("size", "compile", "workers"), "auto") | dict.fromkeys(_NULL_BY_DEFAULT)
    given = parse_arguments(argv, _USAGE, [], timing | {"out": None, "show": None}, rest="parts")
    parts = list(dict.fromkeys(given["parts"]))
    paths = {
        key: Path(str(given[key])).expanduser() for key in ("images", "scenes", "out", "show") if given[key] is not None
    }
    if "show" in paths:
        if unused := [key for key in timing if given[key] != timing[key]]:
            raise UserError(f"show times nothing; leave {unused[0]} out.")
        _show(paths["show"], paths.get("out", paths["show"]).with_suffix(".png"), parts)
        return
    out = paths.get("out") or Path("runs/bench", f"{time.strftime('%Y%m%d-%H%M%S')}.json")
    if out.suffix != ".json" or out.exists():
        raise UserError(f"out is {out}; give a new file that ends in .json.")
    from robust_attention.console import quieten_libraries
    from robust_attention.diagnostics.bench import USUAL_PARTS, run_benchmarks
    from robust_attention.diagnostics.timing import FAILURE_PREFIX

    quieten_libraries()
    options = {key: given[key] for key in timing} | {key: paths.get(key) for key in ("images", "scenes")}
    results = run_benchmarks(parts or USUAL_PARTS, out, **options)
    _conclude(results, out.with_suffix(".png"), None)
    print(f"The figures are in {out}.")
    reasons = [row["not_run"] or "" for comparison in results["comparisons"] for row in comparison["rows"]]
    if failed := [reason for reason in reasons if reason.startswith(FAILURE_PREFIX)]:
        raise UserError(f"{len(failed)} implementation(s) were not timed. The first {failed[0]}")


def _show(file: Path, plot: Path, keys: list[str]) -> None:
    from robust_attention.diagnostics.showing import comparison_table, resource_table
    from robust_attention.runs.folder import read_versioned

    results = read_versioned(file)
    if not {"comparisons", "ratios"} <= results.keys():
        raise UserError(f"{file} was not written by bench; give one that was.")
    known = [comparison["key"] for comparison in results["comparisons"]]
    for key in keys:
        if not any(one.startswith(key) for one in known):
            raise UserError(f"{file} has no '{key}'; its comparisons are {', '.join(known)}.")
    for comparison in (one for one in results["comparisons"] if not keys or one["key"].startswith(tuple(keys))):
        print(f"\n{comparison_table(comparison)}")
    if results["resources"] and not keys:
        print(f"\n{resource_table(results['resources'])}")
    _conclude(results, plot, keys or None)


def _conclude(results: dict[str, Any], plot: Path, keys: list[str] | None) -> None:
    from robust_attention.diagnostics.showing import draw, ratio_table

    if results["ratios"]:
        print(f"\n{ratio_table(results['ratios'])}")
    if draw(results, plot, keys):
        print(f"\nThe plot is {plot}.")
