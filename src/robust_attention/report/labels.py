"""Names rows and columns by what sets them apart from the others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robust_attention.report.defaults import GROUPS, has_choice, is_same, task_defaults
from robust_attention.runs.migrations import changed_attention
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import score_title, spell_budget
from robust_attention.version import group_choices

# Hashes, which tell a reader nothing: shown only where nothing else differs.
_OPAQUE = (
    "data",
    "class_list",
    "parts",
    "data.fingerprint",
    "data.vocabulary",
    "vocabulary",
    "validation_data",
    "model.config",
    "tokenizer",
)


# These follow from what a person sets, so they too are shown only where nothing else differs.
_DERIVED = ("data.classes", "trainer.precision", "init_from.step", "init_from.attention", "init_from.run")
_MOST_WORDS = 3


def differing_keys(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for entry in entries for key in entry)
    return [key for key in keys if len({spell(entry.get(key)) for entry in entries}) > 1]


def is_hash(key: str) -> bool:
    return key in _OPAQUE or key.endswith(("_source", "plugin_helpers"))


def attention_words(results: Mapping[str, Any]) -> list[str]:
    """The variant that a run was scored with, and its options that are not the defaults."""
    settings = results["settings"]
    if "swap" in settings:
        # A model that was trained with q tied to k stays so, unasked.
        stays_tied = settings.get("attention", {}).get("share_qk") and settings["swap"].get("share_qk")
        keys = [key for key in results.get("changed_swap", ()) if key != "share_qk" or not stays_tied]
        return _variant_words(settings["swap"], keys)
    return _variant_words(settings["attention"], changed_attention(results)) if "attention" in settings else []


def _variant_words(attention: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    options = flatten(attention)
    return [attention["name"], *(f"{key.removesuffix('.name')}={spell(options.get(key))}" for key in keys)]


def row_labels(all_results: Sequence[Mapping[str, Any]], short: bool = True) -> list[str]:
    """`all_results` has the `results.json` of one run of each row. A swap reads as `softmax → pro`.

    A label has the variant, its options that are not its defaults, and those other settings that differ between the
    rows and are not the task's defaults. A `short` one ends in … after a few of those.
    """
    flats = [flatten(results["settings"]) for results in all_results]
    differing = differing_keys([flat for flat in flats if "pretrained" not in flat])
    keys = [key for key in differing if not key.startswith(("attention.", "swap."))]
    plain = [key for key in keys if not is_hash(key) and key not in _DERIVED]
    plain += _keys_of_other_data(flats, [key for key in keys if key.startswith("data.")])
    parts = []
    for results, flat in zip(all_results, flats, strict=True):
        words = [] if "pretrained" in flat else _set_words(results["task"], flat, plain)
        parts.append(_Label(results, words, min(len(words), _MOST_WORDS) if short else len(words)))
    # Labels that are still equal get the first further setting that tells their rows apart.
    for key in dict.fromkeys([*plain, *_DERIVED, *differing_keys(flats)]):
        namesakes = defaultdict(list)
        for label, flat in zip(parts, flats, strict=True):
            namesakes[str(label)].append((label, flat))
        for group in namesakes.values():
            if len({spell(flat.get(key)) for _, flat in group}) > 1:
                for label, flat in group:
                    if key in flat and not _is_default(label.results["task"], key, flat[key]):
                        label.show(_word(key, flat[key]))
                if len({str(label) for label, _ in group}) == 1:  # One is unset, and the other the default.
                    for label, flat in group:
                        label.show(_word(key, flat.get(key)))
    return list(map(str, parts))


@dataclass
class _Label:
    results: Mapping[str, Any]
    words: list[str]
    shown: int  # how many of them

    def show(self, word: str) -> None:
        rest = [other for other in self.words[self.shown :] if other != word]
        first = list(dict.fromkeys([*self.words[: self.shown], word]))
        self.words, self.shown = first + rest, len(first)

    def __str__(self) -> str:
        settings = self.results["settings"]
        if "pretrained" in settings:
            parts = [settings["pretrained"]]
        else:
            parts = _variant_words(settings["attention"], changed_attention(self.results))
        parts += self.words[: self.shown]
        if len(self.words) > self.shown:
            parts.append("…")
        if "swap" in settings:
            parts += ["→", *attention_words(self.results)]
        return " ".join(parts)


def _keys_of_other_data(flats: Sequence[Mapping[str, Any]], data_keys: list[str]) -> list[str]:
    """What says that rows were trained on other data: their number of classes, or else their fingerprints."""
    trained = [flat for flat in flats if "data.fingerprint" in flat]
    kinds = {tuple(spell(flat.get(key)) for key in data_keys if not is_hash(key)) for flat in trained}
    if len({flat["data.fingerprint"] for flat in trained}) > len(kinds):
        return ["data.fingerprint"]
    return [key for key in data_keys if key == "data.classes"]


def _set_words(task: str, flat: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    defaults = task_defaults(task)
    changed = [key for key in keys if key in flat and not _is_default(task, key, flat[key])]
    words = {key: _word(key, flat[key]) for key in changed}
    for group in GROUPS:
        own = [key for key in changed if key.startswith(f"{group}.")]
        if len(own) > 1 and (choice := _shipped_choice(group, flat)):
            words = {group: f"{group}={choice}"} | {key: word for key, word in words.items() if key not in own}
    if "backbone" in words:  # The other `model.*` keys are that backbone's own.
        naming = [words.pop(key) for key in ("model.name", "model.type") if key in words]
        return [f"model={flat['backbone']}", *naming, *(word for key, word in words.items() if key != "backbone")]
    turned_off = [key for key in keys if key == "augment.rand_augment" and key not in flat and defaults.get(key)]
    return [*words.values(), *(f"{key}=null" for key in turned_off if "augment" not in words)]


def _is_default(task: str, key: str, value: Any) -> bool:
    return key in task_defaults(task) and is_same(value, task_defaults(task)[key]) and key != "ema.decay"


def _shipped_choice(group: str, flat: Mapping[str, Any]) -> str | None:
    return next((choice for choice in group_choices(group) if has_choice(flat, group, choice)), None)


def _word(key: str, value: Any) -> str:
    if key == "adversarial.eps" and value:
        return f"{key}={spell_budget(value)}"
    return f"{key}={spell(value)}"


def column_titles(scores: Sequence[Mapping[str, Any]], with_budget: bool = True) -> list[str]:
    """A distinct title for each record."""
    titles = [score_title(score, with_budget) for score in scores]
    flat = [flatten(score["protocol"]) for score in scores]
    for opaque in (False, True):
        namesakes = defaultdict(list)
        for index, title in enumerate(titles):
            namesakes[title].append(index)
        for indices in namesakes.values():
            keys = [key for key in differing_keys([flat[i] for i in indices]) if (key in _OPAQUE) == opaque]
            for index in indices:
                words = (f"{key}={spell(flat[index][key])}" for key in keys if key in flat[index])
                titles[index] = " ".join([titles[index], *words])
    return titles
