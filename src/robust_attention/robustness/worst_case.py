"""The share of images that survive every L∞ attack at one budget."""

from collections.abc import Iterator

from robust_attention.provenance import now
from robust_attention.robustness.hidden_gradients import attack_name, survivors
from robust_attention.robustness.records import Record, protocol_hash


def worst_cases(peers: list[Record]) -> Iterator[Record]:
    """One for each set of images that two attacks or more have seen whole. A quick look spoils no larger one."""
    protocol = peers[0]["protocol"]
    if protocol["threat"]["norm"] != "Linf" or protocol["space"] != "pixel" or "top1" not in peers[0]["metrics"]:
        return
    by_size = [(record, survivors(record)) for record in sorted(peers, key=lambda one: one["samples"])]
    for record, images in {record["protocol"]["data"]: (record, found) for record, found in by_size}.values():
        # Of records that differ only in their sample limit, the largest stands for all.
        covering = {_attack_hash(other): (other, found) for other, found in by_size if found.keys() >= images.keys()}
        if len(covering) < 2:
            continue
        correct = "".join("1" if all(found[index] for _, found in covering.values()) else "0" for index in images)
        accuracy = {"top1": 100 * correct.count("1") / len(correct)}
        shared = ("eps", "split", "classes", "class_list", "subset", "data", "autocast", "tf32", "exif_rotation")
        yield record | {
            "suite": "worst_case",
            "metrics": accuracy,
            "protocol": {
                **{key: record["protocol"][key] for key in shared if key in record["protocol"]},
                "attacks": sorted(attack_name(other) for other, _ in covering.values()),
                "parts": sorted(covering),
            },
            "notes": [],
            "warnings": [],
            "cells": {"attacked": {"samples": len(correct), **accuracy}},
            "per_sample": {"attacked": record["per_sample"]["attacked"] | {"correct": correct}},
            "requested": now(),
        }


def _attack_hash(record: Record) -> str:
    protocol = {key: value for key, value in record["protocol"].items() if key not in ("subset", "data")}
    return f"{record['suite']}-{protocol_hash({'protocol': protocol})}"
