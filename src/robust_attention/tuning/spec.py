"""A tuning file, together with the command line's overrides. `docs/tuning.md` has the keys."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robust_attention import limits
from robust_attention.config.files import read_plain_yaml
from robust_attention.config.sweep_files import Line, by_key, read_lines
from robust_attention.errors import UserError
from robust_attention.options import Count, as_list, require, require_known
from robust_attention.runs.settings import flatten, spell
from robust_attention.tuning.spaces import Space, parse_space
from robust_attention.version import CONF, group_choices

# What `tune` sets for each job, and what would make the trials' scores unlike each other.
_NOT_OF_A_VARIANT = ("seed", "task", "run_dir", "runs_root", "data.holdout", "data.val_split", "suite", "hydra")


@dataclass(frozen=True)
class VariantSpec:
    name: str
    fixed: Line  # with `attention`
    spaces: dict[str, Space]

    @property
    def size(self) -> float:
        """The number of settings that it could have."""
        return math.prod(space.size for space in self.spaces.values())


@dataclass(frozen=True)
class TuningSpec:
    trials: int
    variants: list[VariantSpec]
    shared: Line
    final: Line
    given: Line  # on the command line
    file: Path

    @classmethod
    def read(cls, name: str, overrides: Sequence[str]) -> Self:
        shipped = group_choices("tune")
        file = CONF / "tune" / f"{name}.yaml" if name in shipped else Path(name).expanduser()
        if not file.is_file():
            raise UserError(f"There is no tuning file '{name}'; give a YAML file, or choose from {', '.join(shipped)}.")
        content, given = read_plain_yaml(file), by_key(overrides, "The command")
        if not isinstance(content, dict) or not content.get("variants"):
            raise UserError(f"{file} has no `variants`; add some, as in `variants: {{softmax: {{}}, rpc: {{}}}}`.")
        require_known(str(file), content, ("trials", "shared", "search", "variants", "final"))
        trials = content.get("trials")
        if "trials" in given:
            trials = given.pop("trials").partition("=")[2]
        if isinstance(trials, str) and trials.isdecimal():
            trials = int(trials)
        if trials is None:
            raise UserError(f"{file} has no `trials`; add the number for each variant, as in `trials: 8`.")
        shared, final = (read_lines(as_list(content.get(key) or []), file) for key in ("shared", "final"))
        try:
            variants = _read_variants(content["variants"], content.get("search"))
        except UserError as error:
            raise UserError(f"In {file}: {error}") from error
        spec = cls(require("trials", trials, Count), variants, shared, final, given, file)
        limits.require_at_most("The number of trials", spec.trials * len(variants), limits.SWEEP_JOBS, "lower trials")
        spec._check_keys()
        return spec

    def _check_keys(self) -> None:
        places = {"`shared`": self.shared, "`final`": self.final, "The command": self.given}
        for place, line in places.items():
            for key in (key.lstrip("+") for key in line):
                if key in ("attention", "attention.name", "sweep", "hparams_search", "hydra/sweeper"):
                    raise UserError(f"{place} has {key}=; list the variants under `variants`, and leave it out.")
                if key == "run_dir":
                    raise UserError(f"{place} has run_dir, and each run needs its own; give runs_root.")
                if line is self.final and key.startswith(("runs_root", "data.holdout", "task")):
                    raise UserError(f"`final` has {key}, which has to be the same for the trials; move it to `shared`.")
                owners = [one.name for one in self.variants if key in one.spaces or key in one.fixed]
                if owners and (line is not self.shared or len(owners) == len(self.variants)):
                    raise UserError(f"{place} sets {key}, which is also set or searched for {owners[0]}; keep one.")

    def for_trials(self, variant: VariantSpec) -> Line:
        """The command's seeds, and all suites, are for the final runs."""
        given = {key: one for key, one in self.given.items() if key != "seed"}
        line = self.shared | variant.fixed | given
        return {key: one for key, one in line.items() if key != "suite"}

    def for_final(self, variant: VariantSpec) -> Line:
        shared = {key: one for key, one in self.shared.items() if key != "seed"}
        line = shared | variant.fixed | self.final | self.given
        return line | {"seed": line.get("seed", "seed=1,2,3")}


def _read_variants(entries: Any, search: Any) -> list[VariantSpec]:
    if isinstance(entries, list) and all(isinstance(name, str) for name in entries):
        entries = dict.fromkeys(entries)
    if not isinstance(entries, Mapping):
        raise UserError("`variants` needs a line for each, such as `softmax: {}`.")
    fixed, shared = _read_keys("`search`", search)
    if fixed:
        raise UserError(
            f"`search` has the one value {next(iter(fixed.values()))}; write choice(a, b), or move it to `shared`."
        )
    variants = []
    for name, entry in entries.items():
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise UserError(f"A variant is named '{name}'; use letters, digits and underscores.")
        fixed, own = _read_keys(name, entry)
        spaces = {key: space for key, space in (shared | own).items() if key not in fixed}
        variants.append(VariantSpec(name, {"attention": f"attention={name}"} | fixed, spaces))
    if not any(variant.spaces for variant in variants):
        raise UserError("Nothing is searched; add a space under `search`, such as `optim.lr: choice(1e-3, 3e-3)`.")
    return variants


def _read_keys(owner: str, entry: Any) -> tuple[Line, dict[str, Space]]:
    """Those that have one value, and those that are searched."""
    if not isinstance(entry or {}, Mapping):
        raise UserError(f"{owner} is {entry!r}; give it lines of `key: space`, or {{}}.")
    fixed, spaces = {}, {}
    flat = {key: " ".join(spell(value).split()) for key, value in flatten(entry or {}).items()}
    for key, text in flat.items():
        if text.count("(") != text.count(")"):
            raise UserError(f"{owner} has {key}: {text}; close its brackets, and inside {{ }} put quotes round it.")
        if key.startswith(_NOT_OF_A_VARIANT):
            raise UserError(f"{owner} has {key}, which is the same for every trial; move it to `shared`.")
        if (space := parse_space(key, text)) is None:
            fixed[key] = f"{key}={text}"
        elif key == "attention":
            raise UserError(f"{owner} searches attention; give each variant a line under `variants`.")
        else:
            spaces[key] = space
    return fixed, spaces
