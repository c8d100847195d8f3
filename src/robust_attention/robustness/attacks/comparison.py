"""Compares a model's attack records: signs of hidden gradients, and the worst case over the attacks.

The signs are those of Athalye, Carlini and Wagner, arXiv:1802.00420. Attacks are compared on the images that both
saw, and an image counts as surviving only if it was also classified correctly when clean.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from scipy.stats import binomtest

from robust_attention.hardware import now
from robust_attention.robustness.attacks.gradient_searches import CHECK, SQUARE
from robust_attention.runs.records import HIDDEN_GRADIENTS, MISLED_QUERIES, Record, has_warning, protocol_hash
from robust_attention.runs.titles import spell_threat

_SIGNIFICANCE = 0.01
_TOLERATED_SHARE = 0.01
# Of an attack's protocol.
_IN_WORST_CASE = (
    "eps",
    "split",
    "classes",
    "class_list",
    "subset",
    "data",
    "autocast",
    "tf32",
    "exif_rotation",
    "edited_variant",
)


def peers_of(attack: Record, records: list[Record]) -> list[Record]:
    """The attacks on the same weights, code and images at the same budget, that one included."""
    alike = (one for one in records if "threat" in one["protocol"] and _setting(one) == _setting(attack))
    return [one for one in alike if _same_images(one, attack)]


def _same_images(one: Record, other: Record) -> bool:
    if "population" in one and "population" in other:
        return one["population"] == other["population"]
    # An older record has only a hash of the images that it scored.
    same_choice = one["per_sample"]["attacked"]["indices"] == other["per_sample"]["attacked"]["indices"]
    key = "data" if same_choice else "exif_rotation"
    return one["protocol"].get(key) == other["protocol"].get(key)


def with_warnings(peers: list[Record]) -> Iterator[Record]:
    for record in peers:
        others = [text for text in record["warnings"] if not text.startswith(HIDDEN_GRADIENTS)]
        yield record | {"warnings": others + [HIDDEN_GRADIENTS + sign for sign in _signs(record, peers)]}


def _setting(record: Record) -> tuple[Any, ...]:
    protocol, weights = record["protocol"], record["weights"]
    threat = (
        protocol["threat"]["norm"],
        protocol["threat"]["budget"],
        protocol["space"],
        *(
            protocol.get(key)
            for key in ("autocast", "tf32", "edited_variant", "stride", "scales", "flip", "patch_size")
        ),
    )
    return weights["hash"], weights.get("chosen_by"), record["per_sample"]["attacked"]["population"], *threat


def survivors(record: Record) -> dict[int, bool]:
    attacked, clean = record["per_sample"]["attacked"], record["per_sample"]["clean"]
    indices = attacked["indices"] or range(len(attacked["correct"]))
    return {i: a == c == "1" for i, a, c in zip(indices, attacked["correct"], clean["correct"], strict=True)}


def _what_is_left(record: Record) -> Mapping[int, int]:
    """For each image, whether it survived, or how many of its pixels are right."""
    attacked = record["per_sample"]["attacked"]
    if record["main_metric"] == "top1":
        return survivors(record)
    return dict(zip(attacked["indices"] or count(), attacked["correct_pixels"], strict=False))


def _access(record: Record) -> str:
    return record["protocol"]["threat"]["access"]


def attack_name(record: Record) -> str:
    if record["suite"] == "patch_fool" and _access(record) == "none":
        return "noise in random patches"
    return record["suite"] + (" (transferred)" if _access(record) == "transfer" else "")


def _signs(record: Record, peers: list[Record]) -> Iterator[str]:
    if _access(record) not in ("gradients", "both"):
        return
    cell, name = record["cells"]["attacked"], record["suite"]
    flat, attacked = cell.get("zero_gradients", 0), cell.get("with_gradient", cell["samples"])
    if _is_many(flat, attacked):
        advice = " Run cascade." if record["main_metric"] == "top1" else " Run a transfer attack."
        yield f"they vanish on {flat:,} of {attacked:,} images." + ("" if name == "cascade" else advice)
    for cascade in (one["cells"]["attacked"] for one in peers if one["suite"] == "cascade"):
        broken = sum(cascade["broken"].get(stage, 0) for stage in (CHECK, SQUARE))
        survived = broken + round(cascade["top1"] / 100 * cascade["samples"])
        if _is_many(broken, survived):
            yield (
                f"cascade's gradient-free search broke {broken:,} of the {survived:,} images that survived its "
                "gradients. " + ("The model may be weaker still." if name == "cascade" else "Report cascade.")
            )
            break
    if name not in ("pgd", "patch_fool", "cascade"):
        return
    own = _what_is_left(record)
    for other in peers:
        is_weak = other["suite"] == "fgsm" or _access(other) in ("queries", "none", "transfer")
        if not is_weak and (name != "cascade" or other["suite"] == "cascade"):  # The cascade should lose to none.
            continue
        theirs = _what_is_left(other)
        shared = own.keys() & theirs.keys()
        only_other = sum(own[i] > theirs[i] for i in shared)
        only_own = sum(theirs[i] > own[i] for i in shared)
        # McNemar's exact test: only the images on which the two attacks disagree carry evidence.
        if only_other and binomtest(only_other, only_other + only_own, 0.5, "greater").pvalue < _SIGNIFICANCE:
            evidence = (
                f"it alone breaks {only_other:,} of {len(shared):,} images, and {name} alone {only_own:,}. "
                + (
                    "Report worst_case."
                    if record["protocol"]["threat"]["norm"] == "Linf"
                    else "Report the lower score."
                )
                if record["main_metric"] == "top1"
                else f"it leaves fewer pixels right in {only_other:,} of {len(shared):,} images, "
                f"and pgd in {only_own:,}. Report the lower score."
            )
            yield f"{attack_name(other)} is stronger than {name} at {spell_threat(record['protocol'])}; {evidence}"


def _is_many(count: int, images: int) -> bool:
    """Whether it is significantly more than the share that an honest model may have."""
    return count > 0 and binomtest(count, images, _TOLERATED_SHARE, "greater").pvalue < _SIGNIFICANCE


def worst_cases(peers: list[Record]) -> Iterator[Record]:
    """One for each set of images that two attacks or more have seen whole. A quick look spoils no larger one."""
    protocol = peers[0]["protocol"]
    if protocol["threat"]["norm"] != "Linf" or protocol["space"] != "pixel" or peers[0]["main_metric"] != "top1":
        return
    by_size = [(record, survivors(record)) for record in sorted(peers, key=lambda one: one["samples"])]
    for record, images in {record["protocol"]["data"]: (record, found) for record, found in by_size}.values():
        # Of records that differ only in their sample limit, the largest stands for all.
        covering = {_attack_hash(other): (other, found) for other, found in by_size if found.keys() >= images.keys()}
        if len(covering) < 2:
            continue
        correct = "".join("1" if all(found[index] for _, found in covering.values()) else "0" for index in images)
        accuracy = {"top1": 100 * correct.count("1") / len(correct)}
        yield record | {
            "suite": "worst_case",
            "metrics": accuracy,
            "protocol": {
                **{key: record["protocol"][key] for key in _IN_WORST_CASE if key in record["protocol"]},
                "attacks": sorted(attack_name(other) for other, _ in covering.values()),
                "parts": sorted(covering),
            },
            "notes": [],
            "warnings": _inherited_warnings([other for other, _ in covering.values()]),
            "cells": {"attacked": {"samples": len(correct), **accuracy}},
            "per_sample": {"attacked": record["per_sample"]["attacked"] | {"correct": correct}},
            "requested": now(),
        }


def _inherited_warnings(attacks: list[Record]) -> list[str]:
    """An attack that was misled does no harm to a worst case, as long as another was not."""
    misled = all(has_warning(attack, MISLED_QUERIES) for attack in attacks)
    texts = (text for attack in attacks for text in attack["warnings"] if not text.startswith(HIDDEN_GRADIENTS))
    return [text for text in dict.fromkeys(texts) if misled or MISLED_QUERIES not in text]


def _attack_hash(record: Record) -> str:
    left_out = "subset", "data", "edited_variant"
    protocol = {key: value for key, value in record["protocol"].items() if key not in left_out}
    return f"{record['suite']}-{protocol_hash({'protocol': protocol})}"
