"""Loads the models of `inspect`, and finds the cells that they are inspected on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from robust_attention.analysis.inspection.findings import CLEAN, Inspected
from robust_attention.attention import Variant
from robust_attention.errors import UserError, some_of
from robust_attention.jobs.config import EvalConfig
from robust_attention.jobs.evaluate import find_checkpoints
from robust_attention.jobs.suites import build_suites, suite_options
from robust_attention.models.swap import swap_attention
from robust_attention.report.experiments import USUAL_BASELINES
from robust_attention.robustness.cells.survival import SurvivalCell
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.suites import trials_of
from robust_attention.robustness.trials import Cell
from robust_attention.runs.settings import spell
from robust_attention.runs.titles import score_title
from robust_attention.tasks import task_class

# In place of a suite's defaults, so that it is one condition. An attack that stops early keeps no images.
_ONE_CONDITION: dict[str, dict[str, Any]] = {
    **{name: {"corruptions": "gaussian_noise", "severities": 3} for name in ("corruptions", "imagenet_c", "cifar_c")},
    "patch_corruption": {"shares": 0.2, "fills": "noise"},
    "pgd": {"early_stop": False},
}
_MOST_CONDITIONS = 12
_CONTEXT = 64  # of a language model's windows, as in the sink rate's definition


def load_models(configs: Sequence[EvalConfig]) -> tuple[list[Inspected], list[str]]:
    """Each config's checkpoints, once each, and what their swaps have lost or added."""
    found: dict[str, tuple[str, LoadedCheckpoint, EvalConfig]] = {}
    for config in configs:
        for checkpoint in find_checkpoints(config):
            loaded = LoadedCheckpoint.load(
                checkpoint, config.weights, config.backend, in_sweep=True, attention=config.attention
            )
            found.setdefault(loaded.weights["hash"], (checkpoint, loaded, config))
    if len(configs) == len(configs[0].checkpoints) == 1:  # The runs in a folder have no order that the user chose.
        found = dict(sorted(found.items(), key=lambda one: _attention_of(one[1][1]) not in USUAL_BASELINES))
    tasks = {loaded.run["task"]: checkpoint for checkpoint, loaded, _ in found.values()}
    if len(tasks) > 1:
        listed = some_of([f"{checkpoint} is of {task}" for task, checkpoint in tasks.items()])
        raise UserError(f"The models are of different tasks: {listed}. Inspect each task's on their own.")
    names = [_attention_of(loaded) for _, loaded, _ in found.values()]
    if len(set(names)) < len(names):
        names = [f"{checkpoint}: {name}" for (checkpoint, _, _), name in zip(found.values(), names, strict=True)]
    models, remarks = [], []
    for name, (checkpoint, loaded, config) in zip(names, found.values(), strict=True):
        model = loaded.model.eval().requires_grad_(False)
        if not any(isinstance(module, Variant) for module in model.modules()):
            try:
                swap_attention(model, "softmax")  # It computes the same, and says where its patches are.
            except UserError as error:
                raise UserError(f"{checkpoint} cannot be inspected. {error}") from error
        models.append(Inspected(name, model, _conditions(loaded, config)))
        remarks += [f"{name}: {text}" for text in loaded.remarks]
    sources = defaultdict(list)
    for name, (checkpoint, _, _) in zip(names, found.values(), strict=True):
        if checkpoint not in name:
            sources[checkpoint].append(name)
    remarks += [f"The weights of {', '.join(own)} are those of {checkpoint}." for checkpoint, own in sources.items()]
    _require_same_samples(models)
    return models, remarks


def _attention_of(loaded: LoadedCheckpoint) -> str:
    settings = loaded.run["attention"] or {"name": "softmax"}
    changed = {} if loaded.file is None or loaded.swapped_in else loaded.model.network.plan.changed_settings()
    trained = " ".join([settings["name"], *(f"{key}={spell(value)}" for key, value in changed.items())])
    if loaded.swapped_in is None:
        return trained
    swapped = " ".join(loaded.swap_words)
    return swapped if loaded.file is None else f"{trained} → {swapped}"


def _conditions(loaded: LoadedCheckpoint, config: EvalConfig) -> dict[str, Cell]:
    task, names = task_class(loaded.run["task"]), list(dict.fromkeys([CLEAN, *config.suite]))
    usual = {}
    for name in names:
        known = suite_options(name, task.name)
        own = {"samples": None, "seed": config.seed or 0, **_ONE_CONDITION.get(name, {})}
        if "context" in known:
            own["context"] = min(_CONTEXT, loaded.model.network.shape.context)
        usual[name] = {key: value for key, value in own.items() if key in known}
    subject = task.subject(loaded.model, loaded.trained_data, config.data)
    cells = {}
    for trial in trials_of(build_suites(names, task.name, usual, config.suites), subject):
        scored = [cell for cell in trial.cells if not cell.reference]
        title = score_title({"suite": trial.suite, "protocol": trial.protocol, "main_metric": None})
        for cell in scored:
            if isinstance(cell, SurvivalCell):
                raise UserError(
                    f"{trial.suite} stops early and keeps no attacked images, so it cannot be inspected; "
                    "use fgsm, spsa, or pgd with its early_stop left out."
                )
            detail = f": {cell.name}" if len(scored) > 1 or "/" in cell.name else ""
            cells[CLEAN if trial.suite == CLEAN else title + detail] = cell
    if len(cells) > _MOST_CONDITIONS:
        raise UserError(
            f"These suites make {len(cells)} conditions, and a page takes {_MOST_CONDITIONS}; "
            "give fewer corruptions, severities or budgets."
        )
    return cells


def _require_same_samples(models: Sequence[Inspected]) -> None:
    first = models[0]
    for other in models[1:]:
        if list(other.cells) != list(first.cells) or other.cells[CLEAN].population() != first.cells[CLEAN].population():
            raise UserError(
                f"{first.name} and {other.name} would not be inspected on the same samples; give one data.root for "
                "all, and models of the same classes."
            )
