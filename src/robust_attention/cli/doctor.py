"""The `doctor` command."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from robust_attention.cli.words import parse_words
from robust_attention.errors import ReportedElsewhere, UserError, some_of
from robust_attention.options import require_choice
from robust_attention.placement import Placement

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


def main(words: Sequence[str]) -> None:
    parts = [word for word in words if "=" not in word and not word.startswith("-")]
    options = {"size": "auto", "compile": "auto", "out": None}
    given = parse_words([word for word in words if word not in parts], _USAGE, [], options)
    out = Path(str(given["out"] or f"runs/doctor/{time.strftime('%Y%m%d-%H%M%S')}.json")).expanduser()
    placement = Placement.given()
    leads = placement is None or placement.rank == 0
    if out.suffix != ".json" or (leads and out.exists()):
        raise UserError(f"out is {out}; give a new file that ends in .json.")
    require_choice("size", given["size"], ("auto", "full", "smoke"))
    from robust_attention.cli.console import quieten_libraries
    from robust_attention.doctor.findings import FAILED
    from robust_attention.doctor.report import PARTS, run_doctor

    for part in parts:
        require_choice("A part", part, PARTS)
    quieten_libraries()
    findings = run_doctor(parts or PARTS, out, given["size"], given["compile"])
    log.info("The findings are in %s.", out)
    if failed := [finding.name for finding in findings if finding.status == FAILED]:
        raise (UserError if leads else ReportedElsewhere)(f"These checks failed, as said above: {some_of(failed)}.")
