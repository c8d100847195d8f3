"""The `pca` command."""

import logging
from collections.abc import Sequence

from robust_attention.cli.arguments import parse_arguments, result_folder
from robust_attention.errors import UserError
from robust_attention.printing import aligned

log = logging.getLogger(__name__)

_USAGE = """usage: robust-attention pca [key=value ...]

Trains rank-one attention to reconstruct Gaussian tokens, which makes it find their first principal axis. Writes
pca.json and pca.png. The closed forms were derived from the summary of arXiv:2605.18315, not taken from the paper.

  spectrum=[3,1.5,1,0.5,0.25]    the tokens' covariance
  lam=0.5                        scales the scores
  prompt_length=inf              inf: the risk is the closed form; a number: it is sampled
  attention=softmax              or linear
  wishart=null                   n: each prompt draws its covariance from n samples of noise·I + spike·vvᵀ,
  dimension=5 noise=0.5 spike=2  which these set, in place of spectrum
  step=null                      null: half the largest stable one, so 1/(8λσ₁²) for inf; a quarter if sampled
  steps=null                     null: enough to converge for inf, and 1,500 otherwise
  starts=8 seed=0                the random starts
  run_dir=null                   null: runs/pca/<attention>-<hash>"""

_PROBLEM = {"spectrum": None, "lam": 0.5, "prompt_length": float("inf"), "attention": "softmax", "wishart": None}
_SPIKE = {"dimension": 5, "noise": 0.5, "spike": 2}
_TRAINING = {"step": None, "steps": None, "starts": 8, "seed": 0}


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, [], _PROBLEM | dict.fromkeys(_SPIKE) | _TRAINING | {"run_dir": None})
    spike = {key: given[key] for key in _SPIKE if given[key] is not None}
    if spike and (given["wishart"] is None or given["spectrum"] is not None):
        raise UserError(f"{next(iter(spike))} belongs to the spiked case; give wishart=<n>, and no spectrum.")
    from robust_attention.analysis.attention_pca import Problem, train_attention_pca
    from robust_attention.analysis.attention_pca.plots import picture
    from robust_attention.analysis.attention_pca.problem import spiked_spectrum
    from robust_attention.files import atomic_write
    from robust_attention.runs.folder import write_versioned

    if given["spectrum"] is None:
        given["spectrum"] = Problem.spectrum if given["wishart"] is None else spiked_spectrum(**_SPIKE | spike)  # type: ignore[arg-type]
    problem = Problem(**{key: given[key] for key in _PROBLEM})
    settings = {key: given[key] for key in _PROBLEM | _TRAINING}
    folder = result_folder(given["run_dir"], "pca", problem.attention, settings)
    result = train_attention_pca(problem, **{key: given[key] for key in _TRAINING})
    write_versioned(folder / "pca.json", {**result, "settings": settings})
    with atomic_write(folder / "pca.png") as stream:
        stream.write(picture(result))

    theory = result["closed_form"]
    margin = f" ± {result['risk_margin']:.4f}" if result["risk_margin"] else ""
    rows = [
        ["", "alignment", "norm", "risk"],
        ["learned", f"{result['alignment']:.5f}", f"{result['norm']:.5f}", f"{result['risk']:.4f}{margin}"],
        [f"closed form; applies {theory['applies']}", "1", f"{theory['norm']:.5f}", f"{theory['risk']:.4f}"],
    ]
    print(aligned(rows))
    print(f"The closed forms were {result['formulas']}.\nWrote pca.json and pca.png in {folder}.")
    if (reached := result["converged_starts"]) < given["starts"]:
        log.warning(
            "Only %d of %d starts have converged in %d steps; raise steps.", reached, given["starts"], result["steps"]
        )
