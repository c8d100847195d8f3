"""What one key is searched over, in the words of Hydra's sweeper, and how Optuna draws a trial from that."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from robust_attention import limits
from robust_attention.config.overrides import exact_ranges, require_shallow
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed

TrialValues = dict[str, str]  # of one trial, by key, as they are typed

RANDOM_TRIALS = 4  # TPE starts with so many. They need no earlier score, and so run at once.
_TPE_DRAWS, _MOST_DRAWS = 5, 1000
_FORMS = "interval(0, 0.2), tag(log, interval(1e-4, 1e-2)), int(interval(1, 6)) or choice(1, 4, 16)"


@dataclass(frozen=True)
class Choices:
    values: list[str]

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def examples(self) -> list[str]:
        return self.values

    def suggest(self, trial: Any, key: str) -> str:
        return self.values[trial.suggest_categorical(key, list(range(len(self.values))))]

    def part(self, place: int) -> Self:
        """One of `RANDOM_TRIALS` equal parts."""
        start, end = (one * len(self.values) // RANDOM_TRIALS for one in (place, place + 1))
        return replace(self, values=self.values[start : max(end, start + 1)])

    def as_param(self, value: str) -> int:
        return self.values.index(value)

    def edge(self, value: str, tried: Sequence[str]) -> str | None:
        """Gives "lower" or "upper" if the value is the first or last of several numbers."""
        with suppress(ValueError):
            numbers = sorted(map(float, self.values))
            if len(numbers) > 1 and math.isfinite(float(value)):
                return {numbers[0]: "lower", numbers[-1]: "upper"}.get(float(value))
        return None


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_whole else math.inf

    @property
    def examples(self) -> list[str]:
        """Just inside its ends, which an option may exclude."""
        inset = 0 if self.is_whole else 1e-9 * (self.high - self.low)
        return [str(self.low + inset), str(self.high - inset)]

    def suggest(self, trial: Any, key: str) -> str:
        if self.is_whole:
            return str(trial.suggest_int(key, self.low, self.high, log=self.is_log))
        value = trial.suggest_float(key, self.low, self.high, log=self.is_log)
        # As few digits as a paper would print, but enough for a narrow interval such as (0.99, 0.999).
        digits = 3 + max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        short = float(f"{value:.{digits}g}")
        return str(short if self.low < short < self.high else value)

    def part(self, place: int) -> Self:
        ends = (np.geomspace if self.is_log else np.linspace)(self.low, self.high, RANDOM_TRIALS + 1)
        low, high = ends[place : place + 2].tolist()
        return replace(self, low=round(low), high=round(high)) if self.is_whole else replace(self, low=low, high=high)

    def as_param(self, value: str) -> float:
        return int(value) if self.is_whole else float(value)

    def edge(self, value: str, tried: Sequence[str]) -> str | None:
        """Its outer tenth, or its outer quarter if nothing beyond was tried."""
        low, own, high = (math.log(one) if self.is_log else one for one in (self.low, float(value), self.high))
        place, numbers = (own - low) / (high - low), list(map(float, tried))
        if place < (0.25 if float(value) == min(numbers) else 0.1):
            return "lower"
        return "upper" if place > (0.75 if float(value) == max(numbers) else 0.9) else None


Space = Choices | Interval


def parse_space(key: str, text: str) -> Space | None:
    """None for a plain value."""
    require_shallow(f"{key}={text}")
    try:
        override = OverridesParser.create().parse_override(f"{key}={exact_ranges(text)}")
    except HydraException:
        raise UserError(f"{key} is '{text}', which is neither a value nor a space; write it as {_FORMS}.") from None
    if not override.is_sweep_override():
        return None
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        ends: tuple[Any, Any] = sweep.start, sweep.end
        low, high = ends
        if not -math.inf < low < high < math.inf or ("log" in sweep.tags and low <= 0):
            raise UserError(f"{key} is '{text}'; give two finite ends, the lower first, and for log both above 0.")
        if unknown := sweep.tags - {"log"}:
            raise UserError(f"{key} has the tag {unknown.pop()}; the only one is log.")
        return Interval(low, high, "log" in sweep.tags, isinstance(low, int))
    if not override.is_discrete_sweep() or "glob(" in text or "shuffle(" in text:
        raise UserError(f"{key} is '{text}', which tune cannot search; write it as {_FORMS}.")
    values = list(dict.fromkeys(islice(override.sweep_string_iterator(), limits.SWEEP_JOBS + 1)))
    if not 0 < len(values) <= limits.SWEEP_JOBS:
        raise UserError(f"{key} is '{text}'; give from 1 to {limits.SWEEP_JOBS:,} values, or an interval.")
    return Choices(values)


def draw(spaces: Mapping[str, Space], tried: Sequence[TrialValues], losses: Sequence[float]) -> TrialValues:
    """The next trial, which repeats none. It follows from the earlier ones alone, so a search can be replayed.

    Args:
        losses: of the trials that have ended; lower is better, and a diverged one has infinity.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for attempt in range(_MOST_DRAWS):
        if len(tried) < RANDOM_TRIALS or attempt >= _TPE_DRAWS:
            values = {key: _at_random(key, space, len(tried), attempt) for key, space in spaces.items()}
        else:
            values = _by_tpe(spaces, tried, losses, derive_seed("tuning", len(tried), attempt))
        if values not in tried:
            return values
    raise UserError(f"No new settings were found after {len(tried)} trials; lower trials, or widen the search.")


def _at_random(key: str, space: Space, number: int, attempt: int) -> str:
    """Each key has its own seed, so that all variants try the same learning rates.

    Each of the first trials draws from another part of the range, since so few would otherwise leave wide gaps.
    """
    import optuna

    if number < RANDOM_TRIALS and attempt == 0:
        space = space.part(sorted(range(RANDOM_TRIALS), key=lambda place: derive_seed("tuning", key, place))[number])
    sampler = optuna.samplers.RandomSampler(derive_seed("tuning", key, number, attempt))
    return space.suggest(optuna.create_study(sampler=sampler).ask(), key)


def _by_tpe(
    spaces: Mapping[str, Space], tried: Sequence[TrialValues], losses: Sequence[float], seed: int
) -> TrialValues:
    import optuna

    def suggest(trial: Any) -> TrialValues:
        return {key: space.suggest(trial, key) for key, space in spaces.items()}

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed))
    for values, loss in zip(tried, losses, strict=True):
        with warnings.catch_warnings(action="ignore"):  # Optuna 2 calls this experimental.
            study.enqueue_trial({key: spaces[key].as_param(value) for key, value in values.items()})
        suggest(trial := study.ask())
        study.tell(trial, loss)
    return suggest(study.ask())
