"""Analyses a model sample by sample, beside its untrained twin."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from robust_attention.analysis.analyzed_model import AnalyzedModel, load_analyzed_model
from robust_attention.analysis.heads import Scores, gram_spectra, head_scores, require_enough_tokens
from robust_attention.analysis.mechanisms import collapse, shrinkage_view
from robust_attention.analysis.recording import Layer
from robust_attention.analysis.samples import Samples
from robust_attention.analysis.tally import Tally
from robust_attention.analysis.verdicts import JUDGED, differences, verdict
from robust_attention.data.sampling import fixed_order
from robust_attention.errors import UserError
from robust_attention.hardware import environment
from robust_attention.hashing import derive_seed
from robust_attention.options import Count, CountOrZero, as_list, require

log = logging.getLogger(__name__)


# The untrained model has its own keys, and so its own chance.
_UNTRAINED = {"learned": "untrained", "gaussian": "untrained_gaussian"}


def analyze(
    checkpoint: str | Path | AnalyzedModel,
    data: str | Path | Samples,
    *,
    samples: int = 16,
    layers: int | Sequence[int] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """What `robust-attention analyze` writes. For other weights or passages, pass what `load_analyzed_model` gives."""
    require("samples", samples, Count)
    require("seed", seed, CountOrZero)
    analyzed = checkpoint if isinstance(checkpoint, AnalyzedModel) else load_analyzed_model(str(checkpoint))
    data = data if isinstance(data, Samples) else Samples.at(Path(data).expanduser(), analyzed.tokens)
    chosen = fixed_order(data.available, "analysis", seed)[:samples].tolist()
    if len(chosen) < samples:
        log.warning("%s has only %d sample(s), of the %d asked for.", data.name, len(chosen), samples)
    untrained, sums = analyzed.untrained(seed), _Sums()
    for index in tqdm(chosen, "samples", leave=False, disable=None, file=sys.stdout):
        inputs = analyzed.encode(data.read(index))
        pairs = list(zip(*(analyzed.layers(one, inputs) for one in (analyzed.network, untrained)), strict=True))
        wanted = {number: pairs[number] for number in _choose(layers, len(pairs))}
        for layer, _ in wanted.values():
            require_enough_tokens(layer.k, _advice_on_tokens(analyzed))
        sums.add(wanted, derive_seed("controls", seed, index))
    return {
        "data": data.name,
        "samples": len(chosen),
        "available": data.available,
        "seed": seed,
        **sums.summary(),
        "shrinkage": shrinkage_view(analyzed, data.read(chosen[0]), seed),
        "environment": environment(torch.device("cpu")),
    }


def _choose(layers: int | Sequence[int] | None, depth: int) -> list[int]:
    if layers is None:
        return list(range(depth))
    if not as_list(layers):
        raise UserError("layers is empty; give one layer or more.")
    numbers = sorted({require("layers", layer, CountOrZero) for layer in as_list(layers)})
    if numbers[-1] >= depth:
        raise UserError(f"There is no layer {numbers[-1]}; give layers from 0 to {depth - 1}.")
    return numbers


def _advice_on_tokens(analyzed: AnalyzedModel) -> str:
    if analyzed.tokens is not None:
        return "raise tokens, or give a longer text, or a model with a longer context"
    return "analyse a model with more patches or heads, as from model.patch_size=4"


class _Sums:
    """Keys of the tallies are paths into the result."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[Any, ...], Tally] = defaultdict(Tally)
        self._layers: dict[int, dict[str, Any]] = {}
        self._failed: Counter[tuple[str, str]] = Counter()
        self._heads = 0

    def add(self, layers: dict[int, tuple[Layer, Layer]], seed: int) -> None:
        over_layers: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        for number, pair in layers.items():
            _, heads, tokens, width = pair[0].k.shape
            self._layers[number] = {
                "number": number,
                "name": pair[0].name,
                "heads": heads,
                "tokens": tokens,
                "width": width,
            }
            self._heads += heads
            for control, scores in _controlled(*pair, derive_seed(seed, number)).items():
                for score, values in scores.items():
                    self._tallies[number, "by_head", score, control].add(values.numpy())
                    self._tallies[number, "scores", score, control].add(values.nanmean().item())
                    over_layers[score, control].append(values)
            for model, layer in zip(("learned", "untrained"), pair, strict=True):
                for kind, values in gram_spectra(layer.k[0]).items():
                    self._tallies[number, "log10_spectrum", kind, model].add(values.numpy())
                for name, value in collapse(layer).items():
                    self._tallies[number, "mechanisms", name, model].add(value)
        for key, parts in over_layers.items():
            self._tallies[None, "scores", *key].add(torch.cat(parts).nanmean().item())
            self._failed[key] += int(torch.cat(parts).isnan().sum())

    def summary(self) -> dict[str, Any]:
        found: dict[int | None, dict[str, Any]] = {None: {}} | self._layers
        for (number, part, name, control), tally in self._tallies.items():
            found[number].setdefault(part, {}).setdefault(name, {})[control] = tally.summary()
        whole = found.pop(None)
        for (score, control), count in self._failed.items():
            whole["scores"][score][control]["failed"] = count
        for one in (whole, *found.values()):
            one["verdicts"] = {score: verdict(score, one["scores"][score]) for score in JUDGED}
        return {"heads_scored": self._heads, **whole, "layers": list(found.values())}


def _controlled(trained: Layer, untrained: Layer, seed: int) -> dict[str, Scores]:
    def scores(layer: Layer, **options: Any) -> dict[str, Scores]:
        return head_scores(layer.q[0], layer.k[0], layer.values[0], output=layer.result.output[0], seed=seed, **options)

    found = scores(trained)
    found |= {_UNTRAINED[name]: one for name, one in scores(untrained, controls=tuple(_UNTRAINED)).items()}
    paired = {score: differences({control: one[score] for control, one in found.items()}) for score in JUDGED}
    for score, by_name in paired.items():
        for name, values in by_name.items():
            found.setdefault(name, {})[score] = values
    return found
