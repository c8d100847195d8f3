"""Groups each task's runs into experiments, and their records into scores."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from robust_attention.report.defaults import GROUPS, IMPLIED, has_choice, is_same
from robust_attention.report.labels import attention_words, column_titles, row_labels
from robust_attention.report.load import ScoredRun, weights_name
from robust_attention.report.tunings import under_its_name
from robust_attention.runs.metrics import Metric, metric_of
from robust_attention.runs.records import Record, protocol_hash
from robust_attention.runs.schemas import Tuning
from robust_attention.runs.settings import flatten, rounded, settings_hash

ScoreKey = tuple[str, str]  # a suite, and the hash of its protocol

USUAL_BASELINES = ("symmetric", "softmax")


@dataclass(frozen=True)
class Score:
    """One suite under one protocol."""

    suite: str
    protocol_hash: str
    title: str
    example: Record
    metrics: dict[str, Metric]

    @property
    def key(self) -> ScoreKey:
        return self.suite, self.protocol_hash


@dataclass(eq=False)
class Experiment:
    """The seeds that were trained with equal settings, with one kind of weights."""

    id: str
    settings: dict[str, Any]
    weights: str = ""  # such as "EMA" or "best"; empty for the last ones
    label: str = ""
    full_label: str = ""  # never cut short
    runs: list[ScoredRun] = field(default_factory=list)
    scores: dict[ScoreKey, dict[Any, Record]] = field(default_factory=dict)  # by seed
    lost: dict[Any, str] = field(default_factory=dict)  # for each seed that has no scores: "diverged" or "failed"

    @property
    def is_swap(self) -> bool:
        """Whether its attention was changed after training."""
        return "swap" in self.settings

    @property
    def is_published(self) -> bool:
        """Whether its weights come from timm or the Hub."""
        return "pretrained" in self.settings

    @property
    def is_edited(self) -> bool:
        """Whether it was scored with other code than it was trained with."""
        return "scored_code" in self.settings

    @property
    def variant(self) -> str | None:
        """None for a published model, and for a swap. A tuned one has the name from its tuning file."""
        if self.is_swap:
            return None
        return self.tunings[0]["name"] if self.tunings else self.settings.get("attention", {}).get("name")

    @cached_property
    def tunings(self) -> list[Tuning]:
        """Two entries of a tuning file may have come to the same settings."""
        found = sorted((one for run in self.runs for one in run.tunings.values()), key=lambda one: one[0])
        return list({tuning["name"]: tuning for _, tuning in found}.values())

    @cached_property
    def named_results(self) -> Mapping[str, Any]:
        return under_its_name(self.runs[0].results | {"settings": self.settings}, self.tunings)

    @cached_property
    def attention(self) -> list[str]:
        words = attention_words(self.named_results)
        return [self.variant, *words[1:]] if self.variant else words

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Its settings as a person would name them. `attention` is the one that it was scored with."""
        results = self.runs[0].results
        facts = {**IMPLIED, "task": results["task"], "weights": self.weights.lower() or "last"}
        facts |= flatten(self.settings)
        if self.is_swap:
            facts = {re.sub(r"^attention\.", "trained.", key): value for key, value in facts.items()}
            facts |= flatten(self.settings["swap"], "attention.")
        names = {"attention": "attention.name", "attention.others": "attention.others.name", "swap": "swap.name"}
        names |= {"trained": "trained.name", "checkpoint": "pretrained", "model": "backbone"}
        facts["steps"] = results.get("training", results).get("total_steps")
        facts |= {short: facts[key] for short, key in names.items() if key in facts}
        if self.tunings:
            facts |= {"tuned": True, "trained" if self.is_swap else "attention": self.tunings[0]["name"]}
        return facts

    @cached_property
    def code_by_seed(self) -> dict[Any, list[str]]:
        """The hashes of the source that each seed was trained with. A run that has none has its commit."""
        found = {}
        for run in self.one_run_per_seed():
            training = run.results.get("training", {})
            commit = training.get("environment", {}).get("commit")
            found[run.results["seed"]] = training.get("code") or ([commit] if commit else [])
        return found

    def has(self, key: str, value: str) -> bool:
        """Whether a setting has that value, as it is typed. One that is unset is null, false or 0."""
        if key in GROUPS and has_choice(self.facts, key, value):
            return True
        if self.tunings and key == ("trained" if self.is_swap else "attention"):
            return any(one["name"] == value for one in self.tunings)
        if self.facts.get(key) is None:
            return value in ("null", "false", "0")
        return is_same(self.facts[key], value)

    def records(self, score: Score) -> dict[Any, Record]:
        """By seed."""
        return self.scores.get(score.key, {})

    def one_run_per_seed(self) -> list[ScoredRun]:
        return list({run.results["seed"]: run for run in self.runs}.values())

    def cost(self) -> dict[str, Any]:
        return cost_of(self.one_run_per_seed())


def cost_of(runs: Sequence[ScoredRun]) -> dict[str, Any]:
    """Means over those seeds. Throughput leaves validation out; hours include it."""
    trainings = [run.results["training"] for run in runs if "training" in run.results]
    peaks = [one["peak_memory_mib"] for one in trainings if one["peak_memory_mib"]]
    rates = [one["samples"] / (one["seconds"] - one["validation_seconds"]) for one in trainings]
    return {
        **runs[0].results["cost"],
        "peak_memory_mib": fmean(peaks) if peaks else None,
        "samples_per_second": fmean(rates) if rates else None,
        "training_hours": fmean(one["seconds"] for one in trainings) / 3600 if trainings else None,
        "hardware": ", ".join(sorted({one["hardware"] for one in trainings})) or None,
    }


@dataclass(frozen=True)
class TaskResults:
    name: str
    experiments: list[Experiment]
    lost_experiments: list[Experiment]  # which have no seed left
    scores: list[Score]
    left_out: list[str]

    @property
    def all_experiments(self) -> list[Experiment]:
        return self.experiments + self.lost_experiments


def group_by_task(runs: Sequence[ScoredRun], row_per_seed: bool = False) -> list[TaskResults]:
    """With `row_per_seed`, each seed counts as an experiment."""
    tasks = []
    for name in sorted({run.results["task"] for run in runs if not run.lost}):
        own = [run for run in runs if run.results["task"] == name]
        experiments, left_out = _group_runs([run for run in own if not run.lost], row_per_seed)
        lost = [] if row_per_seed else _count_lost(experiments, [run for run in own if run.lost])
        tasks.append(TaskResults(name, experiments, lost, _find_scores(experiments), left_out))
    return tasks


def _group_runs(runs: Sequence[ScoredRun], row_per_seed: bool) -> tuple[list[Experiment], list[str]]:
    """The experiments, and a sentence on each run that is left out."""
    by_id: dict[str, Experiment] = {}
    owners: dict[tuple[str, Any], tuple[str, str]] = {}
    left_out = []
    for run in runs:
        seed = run.results["seed"]
        for settings, record in _with_settings(run):
            weights = weights_name(record)
            id = f"{settings_hash(rounded(settings))}/{weights}/{seed if row_per_seed else ''}"
            experiment = by_id.setdefault(id, Experiment(id, settings, weights))
            # Folders with the same weights add up; another training of one seed is no further seed.
            weights_hash, owner = owners.setdefault((id, seed), (record["weights"]["hash"], run.name))
            if weights_hash != record["weights"]["hash"]:
                left_out.append(f"{run.name}: repeats the settings and the seed of {owner}.")
                continue
            experiment.scores.setdefault((record["suite"], protocol_hash(record)), {})[seed] = record
            if run not in experiment.runs:
                experiment.runs.append(run)
    experiments = list(by_id.values())
    results = [one.runs[0].results | {"settings": one.settings} for one in experiments]
    labels = row_labels([one.named_results for one in experiments])
    for one, short, full in zip(experiments, labels, row_labels(results, short=False), strict=True):
        seed = one.runs[0].results["seed"]
        ending = f" seed={seed}" if row_per_seed and seed is not None else ""
        if one.weights:
            ending += f" ({one.weights} weights)"
        one.label, one.full_label = short + ending, full + ending
    experiments.sort(key=lambda one: (one.variant not in USUAL_BASELINES, one.label))
    return experiments, list(dict.fromkeys(left_out))


def _with_settings(run: ScoredRun) -> Iterator[tuple[dict[str, Any], Record]]:
    """Each record with its settings. What edited code has scored is another experiment, under the same protocols."""
    for record in run.records:
        protocol, settings = dict(record["protocol"]), run.results["settings"]
        if edit := protocol.pop("edited_variant", None):
            settings = settings | {"scored_code": run.edits.get(edit, edit)}
        yield settings, record | {"protocol": protocol}


def _count_lost(experiments: Sequence[Experiment], lost: Sequence[ScoredRun]) -> list[Experiment]:
    """Notes each lost seed in its experiments. Returns the further ones that have only lost seeds."""
    further: dict[str, Experiment] = {}
    for run in lost:
        settings, seed = run.results["settings"], run.results["seed"]
        training = _training_hash(settings)
        own = [one for one in experiments if _training_hash(one.settings) == training]
        if not own:
            label = " ".join(run.tunings or attention_words(run.results))
            own = [further.setdefault(training, Experiment(training, settings, "", label, label, [run]))]
        for experiment in own:
            if all(one.lost or one.results["seed"] != seed for one in experiment.runs):  # Another folder may have it.
                experiment.lost[seed] = str(run.lost)
    return list(further.values())


def _training_hash(settings: dict[str, Any]) -> str:
    """Equal for the experiments that come from the same training runs."""
    later = "swap", "swap_code", "scored_code", "plugin_helpers"
    return settings_hash(rounded({key: value for key, value in settings.items() if key not in later}))


def _find_scores(experiments: Sequence[Experiment]) -> list[Score]:
    found: dict[ScoreKey, list[Record]] = defaultdict(list)
    for experiment in experiments:
        for key, by_seed in experiment.scores.items():
            found[key] += by_seed.values()

    def is_outgrown(key: ScoreKey) -> bool:
        """Whether it is a worst case over some attacks, and the same runs have one over more on the same images."""
        protocol = found[key][0]["protocol"]
        return bool(protocol.get("parts")) and any(
            set(protocol["parts"]) < set(records[0]["protocol"].get("parts", ()))
            and records[0]["protocol"]["data"] == protocol["data"]
            and all(one.scores.get(key, {}).keys() <= one.scores.get(other, {}).keys() for one in experiments)
            for other, records in found.items()
        )

    keys = sorted((key for key in found if not is_outgrown(key)), key=lambda key: _order(found[key][0]))
    scores = []
    for key, title in zip(keys, column_titles([found[key][0] for key in keys]), strict=True):
        metrics = {name: metric_of(record, name) for record in found[key] for name in record["metrics"]}
        scores.append(Score(*key, title, found[key][0], metrics))
    return scores


def _order(record: Record) -> tuple[Any, ...]:
    """Clean first, then other images, then attacks."""
    protocol, suite = record["protocol"], record["suite"]
    budget = protocol.get("eps", protocol.get("threat", {}).get("budget"))
    return suite != "clean", budget is not None, suite, budget or 0, -record["samples"], protocol_hash(record)
