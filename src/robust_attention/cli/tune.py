"""The `tune` command."""

import sys
from collections.abc import Sequence

from robust_attention.console import program_for
from robust_attention.distributed.env import DistributedEnv
from robust_attention.errors import UserError
from robust_attention.launch.slurm.site import site_environment
from robust_attention.version import group_choices

_USAGE = """usage: robust-attention tune FILE [key=value ...] [--config-dir FOLDER]

Gives each variant the same number of trials on a holdout, in <runs_root>/trials. Then trains each one's best settings
on fresh seeds with all the data, and scores them, in <runs_root>/final. The same command resumes.

FILE is a YAML file like this, or a shipped one ({shipped}):

  trials: 8                       # for each variant
  shared: [task=digits, trainer.max_epochs=3]
  search:
    optim.lr: tag(log, interval(1e-4, 1e-2))
  variants:                       # what is searched or set for that one alone
    softmax: {{}}
    rpc: {{attention.lam: "choice(1, 4, 16)"}}
  final: ["seed=1,2,3", suite=pgd]

The overrides are those of train, such as hydra/launcher=slurm, and trials=N. seed and suite are for the final runs."""


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(_USAGE.format(shipped=", ".join(group_choices("tune"))))
        sys.exit(0)
    files, overrides, flags, words = [], [], [], iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in ("--config-dir", "-cd"):
            flags.append(f"--config-dir={value if equals else next(words, '')}")
        elif word.startswith("-"):
            raise UserError(f"tune has no {flag}; write key=value, or see --help.")
        elif equals or (word.startswith("~") and not word.startswith("~/")):
            overrides.append(word)
        else:
            files.append(word)
    if len(files) != 1:
        raise UserError(f"tune needs one FILE; {_USAGE.splitlines()[0]}")
    if DistributedEnv.given() is not None:
        raise UserError("tune starts its jobs' ranks itself; run it without torchrun or srun, with trainer.devices.")

    from robust_attention.tuning.spec import TuningSpec

    spec = TuningSpec.read(files[0], overrides)

    from robust_attention.tuning.search import Tuner

    is_on_slurm = any("hydra/launcher=slurm" in line.values() for line in (spec.shared, spec.final, spec.given))
    with site_environment(wanted=is_on_slurm):
        Tuner(spec, [*program_for("tune"), *argv], flags).run()
