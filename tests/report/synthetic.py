"""Writes run folders with made-up scores, so that a report can be tested without training."""

import json
from pathlib import Path

from robust_attention.hashing import digest
from robust_attention.runs.records import HIDDEN_GRADIENTS, protocol_hash

HIDDEN = HIDDEN_GRADIENTS + "the attack's gradient is zero on 9 of 20 images."
_IMAGES = {"split": "validation", "classes": 10, "data": "8aa9e9e6"}


def record(suite, metrics, protocol, samples=200, **fields):
    return {
        "suite": suite,
        "metrics": metrics,
        "samples": samples,
        "protocol": protocol,
        "partial": False,
        "missing": [],
        "notes": [],
        "warnings": [],
        "cells": {"clean": {"samples": samples, **metrics}},
        "per_sample": {},
        "requested": "2025-01-01T00:00:00+00:00",
        "environment": {},
    } | fields


def clean(top1, protocol=None, **fields):
    return record("clean", {"top1": top1, "ece": 10 - top1 / 16}, _IMAGES | (protocol or {}), **fields)


def answers(correct):
    """A clean score with the answer on each sample, from a text of 0 and 1."""
    top1 = 100 * correct.count("1") / len(correct)
    return clean(top1, samples=len(correct), per_sample={"clean": {"correct": correct}})


def fgsm(top1, levels=4, **fields):
    """On a part of the images, with a budget of `levels`/255."""
    threat = {"norm": "Linf", "budget": levels / 255}
    protocol = _IMAGES | {"eps": levels / 255, "threat": threat, "subset": {"samples": 20, "seed": 0}}
    cells = {"attacked": {"samples": 20, "top1": top1}, "clean": {"samples": 20, "top1": 90, "reference": True}}
    per_sample = {name: {"population": "c8ae7d87", "indices": None, "correct": ""} for name in cells}
    partial = {"partial": True, "missing": ["a limit of 20 of 200 images"]}
    return record("fgsm", {"top1": top1}, protocol, 20, cells=cells, per_sample=per_sample, **partial, **fields)


def corruptions(top1):
    offsets = {"fog/1": 6, "fog/5": -2, "contrast/1": 3, "contrast/5": -7}
    cells = {name: {"samples": 200, "top1": top1 + offset} for name, offset in offsets.items()}
    return record("corruptions", {"top1": top1}, _IMAGES | {"generated_by": "imagecorruptions"}, 800, cells=cells)


def perplexity(value):
    return record("clean", {"perplexity": value}, {"split": "test", "context": 256, "data": "5d1c07b2"}, 24_000)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"format_version": 1, **content}))


def write_run(folder, variant, seed, records=(), *, task="digits", options=None, state="finished", **settings):
    """A run that has trained, and has those scores. Any other `state` leaves it without results.

    Args:
        options: those of the variant that are not its defaults.
        settings: replace the usual ones, group by group.
    """
    folder = Path(folder)
    attention = {"name": variant} | ({"lam": 4} if variant == "rpc" else {}) | (options or {})
    usual = {"task": task, "attention": attention, "model": {"depth": 2}, "data": {"fingerprint": "031bda2f"}}
    head = {"seed": seed, "settings": usual | settings}
    step, error = (40, None) if state == "finished" else (10, "The loss is NaN.")
    write(folder / "status.json", head | {"state": state, "error": error, "step": step, "total_steps": 40})
    if state != "finished":
        return folder
    history = [{"step": 20 * epoch, "epoch": epoch, "train/loss": 2 / epoch + seed / 8} for epoch in (1, 2)]
    if variant == "rpc":
        history[-1]["train/layer0/shrinkage_share"] = 0.25 + seed / 64
    training = {"step": 40, "total_steps": 40, "samples": 2560, "seconds": 36 + seed, "validation_seconds": 4}
    training |= {"peak_memory_mib": 12.5, "hardware": "1 × CPU", "history": history}
    cost = {"parameters": 1074, "macs": 7000 if variant == "rpc" else 5000}
    results = {"task": task, "changed_attention": list(options or {}), "training": training, "cost": cost}
    write(folder / "results.json", head | results | {"suites": {}})
    add_records(folder, records)
    return folder


def add_records(folder, records, **weights):
    """`weights` has what sets them apart from the run's last raw weights."""
    results = json.loads((folder / "results.json").read_text())
    own = digest([results["seed"], results["settings"]], 16)
    weights = {"hash": own, "kind": "raw", "checkpoint": "last.ckpt", "chosen_on_scored_split": False} | weights
    for one in records:
        name = f"{one['suite']}-{weights['hash']}-{protocol_hash(one)}.json"
        write(folder / "records" / name, one | {"weights": weights})


def add_best_weights(folder, records):
    add_records(folder, records, hash="b0", checkpoint="best.ckpt", chosen_by="val/top1", chosen_on_scored_split=True)


def add_swap(folder, variant, records):
    """The run's scores with another attention."""
    results, swap = json.loads((folder / "results.json").read_text()), folder / f"swaps/to-{variant}"
    write(swap / "results.json", results | {"settings": results["settings"] | {"swap": {"name": variant}}})
    add_records(swap, records, trained_hash=digest([results["seed"], results["settings"]], 16))


def write_study(root):
    """Two tasks with several seeds. One seed diverged, the attack is partial, and one of its scores has a warning."""
    root = Path(root)
    for seed, luck in enumerate([0, 1.5, 2.25]):
        scores = [clean(60 + luck), corruptions(40 - luck), fgsm(30 + 5 * seed)]
        write_run(root / f"softmax/seed{seed}", "softmax", seed, scores)
        warnings = [HIDDEN] if seed == 1 else []
        scores = [clean(80 + luck / 2), corruptions(41 + luck), fgsm(75 + 5 * (seed == 2), warnings=warnings)]
        write_run(root / f"rpc/seed{seed}", "rpc", seed, scores)
        state = "diverged" if seed == 2 else "finished"
        scores = [clean(62 + luck), fgsm(20 + 30 * seed)]
        write_run(root / f"rpc-inf/seed{seed}", "rpc", seed, scores, options={"lam": "inf"}, state=state)
    add_best_weights(root / "rpc/seed0", [clean(83)])
    for seed in (0, 1):
        write_run(root / f"text/softmax/seed{seed}", "softmax", seed, [perplexity(34 + seed / 2)], task="wikitext103")
        write_run(root / f"text/rpc/seed{seed}", "rpc", seed, [perplexity(33.5 + seed)], task="wikitext103")
    return root
