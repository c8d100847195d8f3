"""The `doctor` command."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from robust_attention.cli.arguments import parse_arguments
from robust_attention.distributed.env import DistributedEnv
from robust_attention.errors import ReportedElsewhere, UserError, some_of
from robust_attention.options import require, require_choice

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention doctor [PART ...] [key=value ...]

Checks that this machine can train, and says how to mend what it cannot. It needs no data. By default, all parts:

  system     the driver, the GPUs, the C compiler, cores, shared memory and the cache folders
  ranks      Gloo and NCCL between the ranks, when torchrun or srun starts it
  kernels    each fused kernel in each precision, against the reference
  speed      RPC's schedules and its reference at the tasks' shapes; backend=auto then takes the winners
  steps      a few training steps of each task

  size=auto       the tasks' own shapes on a GPU; smoke is tiny
  compile=auto    as in train
  out=runs/doctor/<time>.json    what it found, for a bug report"""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, [], {"size": "auto", "compile": "auto", "out": None}, rest="parts")
    parts = given["parts"]
    out = Path(str(given["out"] or f"runs/doctor/{time.strftime('%Y%m%d-%H%M%S')}.json")).expanduser()
    env = DistributedEnv.given()
    leads = env is None or env.rank == 0
    if out.suffix != ".json" or (leads and out.exists()):
        raise UserError(f"out is {out}; give a new file that ends in .json.")
    require("size", given["size"], Literal["auto", "full", "smoke"])
    from robust_attention.console import quieten_libraries
    from robust_attention.diagnostics.doctor import PARTS, run_doctor
    from robust_attention.diagnostics.findings import FAILED

    for part in parts:
        require_choice("A part", part, PARTS)
    quieten_libraries()
    findings = run_doctor(parts or PARTS, out, given["size"], given["compile"])
    log.info("The findings are in %s.", out)
    if failed := [finding.name for finding in findings if finding.status == FAILED]:
        raise (UserError if leads else ReportedElsewhere)(f"These checks failed, as said above: {some_of(failed)}.")
