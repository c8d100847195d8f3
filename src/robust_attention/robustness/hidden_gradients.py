"""Sets a model's attack records against each other: signs of hidden gradients, and the worst case.

The signs are those of Athalye, Carlini and Wagner, arXiv:1802.00420. Attacks are compared on the images that
both saw, and an image counts as surviving only if it was also classified correctly when clean.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from scipy.stats import binomtest

from robust_attention.robustness.attacks.budgets import spell_budget
from robust_attention.robustness.records import Record, protocol_hash

WARNING_PREFIX = "Gradients may be hidden: "
_SIGNIFICANCE = 0.01
_TOLERATED_FLAT_SHARE = 0.01


def cross_examine(new: Record, records: list[Record]) -> list[Record]:
    """The records to write now that `new` is among `records`."""
    peers = [one for one in records if "threat" in one["protocol"] and _setting(one) == _setting(new)]
    for record in peers:
        others = [text for text in record["warnings"] if not text.startswith(WARNING_PREFIX)]
        record["warnings"] = others + [WARNING_PREFIX + sign for sign in _signs(record, peers)]
    combined = new["protocol"]["threat"]["norm"] == "Linf" and new["protocol"]["space"] == "pixel"
    return peers + (_worst_case(peers) if combined else [])


def _setting(record: Record) -> tuple[Any, ...]:
    protocol, weights = record["protocol"], record["weights"]
    threat = (
        protocol["threat"]["norm"],
        protocol["threat"]["budget"],
        protocol["space"],
        protocol.get("autocast"),
    )
    return weights["hash"], weights.get("chosen_by"), record["per_sample"]["attacked"]["population"], *threat


def _survivors(record: Record) -> dict[int, bool]:
    attacked, clean = record["per_sample"]["attacked"], record["per_sample"]["clean"]
    indices = attacked["indices"] or range(len(attacked["correct"]))
    return {i: a == c == "1" for i, a, c in zip(indices, attacked["correct"], clean["correct"], strict=True)}


def _access(record: Record) -> str:
    return record["protocol"]["threat"]["access"]


def _name(record: Record) -> str:
    return record["suite"] + (" (transferred)" if _access(record) == "transfer" else "")


def _signs(record: Record, peers: list[Record]) -> Iterator[str]:
    if _access(record) not in ("gradients", "both"):
        return
    cell = record["cells"]["attacked"]
    flat = cell.get("zero_gradients", 0)
    if binomtest(flat, cell["samples"], _TOLERATED_FLAT_SHARE, "greater").pvalue < _SIGNIFICANCE:
        yield f"they vanish on {flat:,} of {cell['samples']:,} images. Run square, or a transfer attack."
    if record["suite"] != "pgd":
        return
    own = _survivors(record)
    for rival in peers:
        if rival["suite"] != "fgsm" and _access(rival) not in ("queries", "none", "transfer"):
            continue
        theirs = _survivors(rival)
        shared = own.keys() & theirs.keys()
        only_rival = sum(own[i] and not theirs[i] for i in shared)
        only_pgd = sum(theirs[i] and not own[i] for i in shared)
        # McNemar's exact test: only the images on which the two attacks disagree carry evidence.
        if only_rival and binomtest(only_rival, only_rival + only_pgd, 0.5, "greater").pvalue < _SIGNIFICANCE:
            yield (
                f"{_name(rival)} is stronger than pgd at {spell_budget(record['protocol']['eps'])}; it alone breaks "
                f"{only_rival:,} of {len(shared):,} images, and pgd alone {only_pgd:,}. Report worst_case."
            )


def _worst_case(peers: list[Record]) -> list[Record]:
    """Of records that differ only in their sample limit, the largest stands for all."""
    attacks = {}
    for record in sorted(peers, key=lambda one: one["samples"]):
        protocol = {key: value for key, value in record["protocol"].items() if key not in ("subset", "data")}
        attacks[f"{record['suite']}-{protocol_hash({'protocol': protocol})}"] = record
    survivors = [_survivors(record) for record in attacks.values()]
    shared = sorted(set.intersection(*map(set, survivors)))
    if len(attacks) < 2 or not shared:
        return []

    correct = "".join("1" if all(one[index] for one in survivors) else "0" for index in shared)
    first = next(iter(attacks.values()))
    accuracy = {"top1": 100 * correct.count("1") / len(correct)}
    protocol = {
        "eps": first["protocol"]["eps"],
        "attacks": sorted(map(_name, attacks.values())),
        "parts": sorted(map(protocol_hash, attacks.values())),
    }
    per_sample = {
        "correct": correct,
        "indices": shared,
        "population": first["per_sample"]["clean"]["population"],
    }
    return [
        first
        | {
            "suite": "worst_case",
            "metrics": accuracy,
            "samples": len(shared),
            "protocol": protocol,
            "partial": any(record["partial"] for record in attacks.values()),
            "missing": sorted({text for record in attacks.values() for text in record["missing"]}),
            "warnings": [],
            "cells": {"attacked": {"samples": len(shared), **accuracy}},
            "per_sample": {"attacked": per_sample},
            "created": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
    ]
