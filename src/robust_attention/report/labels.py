"""Names rows and columns by what sets them apart from the others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from robust_attention.core.settings import flatten, settings_hash, spell
from robust_attention.report.old_runs import changed_attention
from robust_attention.robustness.titles import score_title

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


def differing_keys(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for entry in entries for key in entry)
    return [key for key in keys if len({spell(entry.get(key)) for entry in entries}) > 1]


def row_labels(all_results: Sequence[Mapping[str, Any]]) -> list[str]:
    """`all_results` has the `results.json` of one run of each row. A swap reads as `softmax → pro`."""
    unswapped = [
        {**results, "settings": {key: value for key, value in results["settings"].items() if key != "swap"}}
        for results in all_results
    ]
    labels = _trained_labels(unswapped)
    swaps = [flatten(results["settings"].get("swap", {})) for results in all_results]
    for index, (results, swap) in enumerate(zip(all_results, swaps, strict=True)):
        if swap:
            siblings = [
                one
                for one, label in zip(swaps, labels, strict=True)
                if one.get("name") == swap["name"] and label.partition(" → ")[0] == labels[index]
            ]
            keys = dict.fromkeys([*results.get("changed_swap", ()), *differing_keys(siblings)])
            labels[index] += " → " + " ".join([swap["name"], *_option_words(swap, keys)])
    return labels


def _option_words(options: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    words = (f"{key}={spell(options.get(key))}" for key in keys)
    return [word.replace("others.name=", "others=") for word in words if not _is_unset_other(word)]


def _trained_labels(all_results: Sequence[Mapping[str, Any]]) -> list[str]:
    all_settings = [results["settings"] for results in all_results]
    trained = [flatten(settings) for settings in all_settings if "pretrained" not in settings]
    shown = [key for key in differing_keys(trained) if not key.startswith("attention.")]
    plain = [key for key in shown if key not in _OPAQUE]
    data_keys = [key for key in plain if key.startswith("data.")]
    kinds_of_data = {tuple(spell(flat.get(key)) for key in data_keys) for flat in trained}
    if len({flat.get("data.fingerprint") for flat in trained}) <= len(kinds_of_data):
        shown = plain
    # Each variant usually has a parent of its own, which is no difference worth a hash in every label.
    experiments = {settings_hash(settings) for settings in all_settings}
    for hidden in (("init_from.run", "init_from.attention"), ("init_from.run",)):
        labels = _labels(all_results, [key for key in shown if key not in hidden])
        if len(set(labels)) == len(experiments):
            return labels
    return _labels(all_results, shown)


def _labels(all_results: Sequence[Mapping[str, Any]], shown: list[str]) -> list[str]:
    labels, all_settings = [], [results["settings"] for results in all_results]
    for results, settings in zip(all_results, all_settings, strict=True):
        if "pretrained" in settings:
            labels.append(settings["pretrained"])
            continue
        flat, name = flatten(settings), settings["attention"]["name"]
        # One variant's defaults are not a difference from another's.
        siblings = [
            flatten(other["attention"]) for other in all_settings if other.get("attention", {}).get("name") == name
        ]
        options = dict.fromkeys([*changed_attention(results), *differing_keys(siblings)])
        words = _option_words(flatten(settings["attention"]), options)
        words += [f"{key}={spell(flat.get(key))}" for key in shown if key in flat or not key.startswith("init_from.")]
        if "init_from" not in settings and any("init_from" in other for other in all_settings):
            words.append("init_from=null")
        labels.append(" ".join([name, *words]))
    return labels


def _is_unset_other(word: str) -> bool:
    return word.startswith("others.") and word.endswith("=null")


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
