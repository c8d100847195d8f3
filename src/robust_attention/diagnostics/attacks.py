"""The time and the strength of our attacks beside Foolbox's PGD and AutoAttack, on a user's trained classifiers."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from robust_attention.diagnostics.cpu_time import on_one_thread
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Benchmark, CannotRun, Implementation, compare
from robust_attention.distributed.collectives import Ranks
from robust_attention.errors import UserError
from robust_attention.jobs.suites import build_suites
from robust_attention.models.behaviour import is_random
from robust_attention.robustness.attacks.libraries import foolbox_pgd
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.scoring import Request, score_cells
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.titles import spell_threat
from robust_attention.tasks import task_class

PGD, LAST_STEP, CASCADE = "suite=pgd", "early_stop=false", "suite=cascade"
FOOLBOX, AUTOATTACK = "Foolbox's PGD", "standard AutoAttack"

# Each row's suite, and its options.
_SUITES: dict[str, tuple[str, dict[str, Any]]] = {
    PGD: ("pgd", {}),
    LAST_STEP: ("pgd", {"early_stop": False}),
    FOOLBOX: ("pgd", {"early_stop": False}),
    CASCADE: ("cascade", {}),
    AUTOATTACK: ("autoattack", {}),
}
_PIXELS_IN_A_BATCH = 512 * 64 * 64  # AutoAttack does not refill its batches, so small ones would be unfair to it.


def pgd(setting: Setting) -> Iterator[Benchmark]:
    return _benchmarks("pgd", [FOOLBOX, PGD], setting)


def cascade(setting: Setting) -> Iterator[Benchmark]:
    return _benchmarks("cascade", [AUTOATTACK, CASCADE, PGD, LAST_STEP], setting)


def _benchmarks(part: str, rows: list[str], setting: Setting) -> Iterator[Benchmark]:
    subjects = {checkpoint: _subject(checkpoint, setting) for checkpoint in setting.attacked.checkpoints}
    with nullcontext(setting) if setting.on_gpu else on_one_thread(setting) as setting:
        once = replace(setting, size=replace(setting.size, rounds=1))
        for checkpoint, (task, subject) in subjects.items():
            found: dict[str, Any] = {}
            timed = compare({row: partial(_attack, row, task, subject, found, setting) for row in rows}, once)
            for row in (row for row in timed if row.name in found):
                row.accuracy = found[row.name].metrics["top1"]
            images = min(setting.attacked.samples, len(subject.validation.images))
            title = f"{checkpoint} at {spell_threat({'eps': setting.attacked.eps})}, on {images:,} images"
            yield Benchmark(f"{part}/{checkpoint}", title, images, timed)


def _subject(checkpoint: str, setting: Setting) -> tuple[str, Subject]:
    loaded = LoadedCheckpoint.load(checkpoint)
    task = task_class(loaded.run["task"])
    subject = task.subject(loaded.model, loaded.trained_data, {"root": str(setting.images)} if setting.images else {})
    if not isinstance(subject, Subject):
        raise UserError(f"{checkpoint} is no image classifier; give checkpoints that are.")
    subject.model.to(setting.device).eval().requires_grad_(False)
    subject.validation  # noqa: B018 (Missing data stops the command before anything is timed.)
    return task.name, subject


def _attack(row: str, task: str, subject: Subject, outcomes: dict[str, Any], setting: Setting) -> Implementation:
    """Every row runs in `eval`'s loop, from the images' files to their fates."""
    name, options = _SUITES[row]
    shared = {"eps": setting.attacked.eps, "samples": setting.attacked.samples}
    (suite,) = build_suites(name, task, {name: options | shared})
    try:
        cell: Any = suite.trials(subject)[0].cells[0]
    except UserError as error:
        raise CannotRun(str(error)) from error
    if row == FOOLBOX:
        perturb = partial(foolbox_pgd, **suite.arguments())  # type: ignore[attr-defined]
        cell = replace(cell, attack=replace(cell.attack, perturb=perturb))
    if row in (FOOLBOX, AUTOATTACK):
        cell = replace(cell, attack=replace(cell.attack, check_gradients=False))
    request = Request(cell, subject.model, row, is_random(subject.model, setting.device))
    context = EvalContext(Ranks(setting.device), max(1, _PIXELS_IN_A_BATCH // subject.image_size**2))

    def clock() -> float:
        start = setting.clock()
        (outcomes[row],) = score_cells([[request]], context, row)
        return setting.clock() - start

    return Implementation(clock)
