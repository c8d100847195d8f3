"""What each attention layer does to its tokens: the curves by depth that papers on oversmoothing and sinks print."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from robust_attention.analysis.recording import SUPPORTED, Layer, recording
from robust_attention.analysis.tally import Tally
from robust_attention.errors import UserError

TITLES = {
    "token_similarity": "token similarity",
    "head_distance": "head distance",
    "entropy": "entropy (nats)",
    "diagonal_weight": "weight on the diagonal",
    "effective_rank": "effective rank",
    "sink_rate": "sink rate",
}
_OF_WEIGHTS = ("head_distance", "entropy", "diagonal_weight", "sink_rate")
_SINK_WEIGHT = 0.3  # as in Gu et al., arXiv:2410.10781


def token_similarity(tokens: Tensor) -> float:
    """The mean cosine over all pairs of tokens, [N, C]."""
    unit = normalize(tokens.double(), dim=1)
    return float((unit.sum(0).square().sum() - unit.square().sum()) / (len(unit) * (len(unit) - 1)))


def effective_rank(tokens: Tensor) -> float:
    """Roy and Vetterli's: the exponential of the entropy of the singular values, scaled to sum to 1."""
    values = torch.linalg.svdvals(tokens.double())
    return float(torch.special.entr(values / values.sum()).sum().exp())


def head_distance(weights: Tensor) -> float:
    """The mean Frobenius distance between two heads' weights, [H, N, N]."""
    return float(torch.pdist(weights.flatten(1).double()).mean())


def of_one_sample(tokens: Tensor, weights: Tensor | None) -> dict[str, float | str]:
    """Each statistic, or the reason why it has none. `tokens` is [N, C], and `weights` [H, N, N]."""
    if not tokens.isfinite().all():
        return dict.fromkeys(TITLES, "its output is not finite")
    found: dict[str, float | str] = {
        "token_similarity": token_similarity(tokens) if len(tokens) > 1 else "there is only one token",
        "effective_rank": effective_rank(tokens),
    }
    if weights is None:
        return found | dict.fromkeys(_OF_WEIGHTS, "its variant has no attention_map")
    weights = weights.double()
    entropy = float(torch.special.entr(normalize(weights, p=1, dim=2)).sum(2).mean())  # Not all rows sum to 1.
    return found | {
        "head_distance": head_distance(weights) if len(weights) > 1 else "there is only one head",
        "entropy": "its weights are signed" if (weights < 0).any() else entropy,
        "diagonal_weight": float(weights.diagonal(dim1=1, dim2=2).mean()),
        "sink_rate": float((weights[:, :, 0].mean(1) > _SINK_WEIGHT).double().mean()),
    }


class LayerStatistics:
    """Running means over samples. A statistic that is absent for one sample is absent for its layer."""

    def __init__(self, block_output: bool = False) -> None:
        self._block_output = block_output
        self._tallies: dict[tuple[int, str], Tally] = defaultdict(Tally)
        self._absent: dict[tuple[int, str], str] = {}

    def add(self, layers: Sequence[Layer]) -> None:
        """What `recording` saw of one sample. A layer that ran several times, as for several windows, is averaged."""
        if not layers:
            raise UserError(f"This model has no self-attention that can be seen; {SUPPORTED}.")
        values = defaultdict(list)
        for number, layer in zip(layer_numbers(layers), layers, strict=True):
            for found in self._of_each_row(layer):
                for name, value in found.items():
                    if isinstance(value, str):
                        self._absent[number, name] = value
                    else:
                        values[number, name].append(value)
        for key, own in values.items():
            self._tallies[key].add(sum(own) / len(own))

    def _of_each_row(self, layer: Layer) -> Iterator[dict[str, float | str]]:
        tokens, weights = layer.tokens if self._block_output else layer.projected, layer.weights()
        if tokens is None:
            raise UserError(f"The output of this model's attention cannot be seen; {SUPPORTED}.")
        padding = layer.context.key_padding_mask
        for row in range(len(tokens)):
            real: Any = slice(None) if padding is None else ~padding[row]
            own = None if weights is None else weights[row][:, real][:, :, real].cpu()
            yield of_one_sample(tokens[row][real].cpu(), own)

    def frame(self) -> pd.DataFrame:
        """`margin` is half of the 95% interval over samples, and `absent` the reason why `value` is NaN."""
        rows = []
        for layer in sorted({layer for layer, _ in (*self._tallies, *self._absent)}):
            for name in TITLES:
                absent = self._absent.get((layer, name))
                summary = {} if absent else self._tallies[layer, name].summary()
                rows.append((layer, name, summary.get("mean"), summary.get("margin"), absent))
        frame = pd.DataFrame(rows, columns=["layer", "statistic", "value", "margin", "absent"])
        return frame.astype({"value": float, "margin": float})


def layer_numbers(layers: Sequence[Layer]) -> list[int]:
    """From 0, in the order in which they first ran. A segmenter's decoder follows its encoder."""
    modules = [id(layer.variant or layer) for layer in layers]
    order = list(dict.fromkeys(modules))
    return [order.index(module) for module in modules]


@torch.no_grad()
def layer_statistics(model: nn.Module, inputs: Any, *, block_output: bool = False, **arguments: Tensor) -> pd.DataFrame:
    """Runs the model in eval mode on one sample at a time, and averages each attention layer's statistics.

    Args:
        model: one of ours, a plain timm ViT or Hugging Face transformer, or one that `swap_attention` has changed.
        inputs: a batch, a list of sentences, or a tokenizer's dict. Padding is left out.
        block_output: takes `token_similarity` and `effective_rank` of each block's output. By default they are of the
            attention's output after its projection, before the residual connection.
        arguments: further batches for the model, such as `key_padding_mask`.

    Returns:
        The columns `layer` (from 0), `statistic` and `value`. `margin` is half of the 95% interval over the samples.
        Where a variant has no such statistic, `value` is NaN and `absent` says why.
    """
    if not isinstance(model, nn.Module):
        raise UserError(
            f"layer_statistics takes a model, not a {type(model).__name__}; give run.model, or load_model(...)."
        )
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Tensor):
        raise UserError("layer_statistics takes one batch, not a list of tensors; join them with torch.stack.")
    positional, named = ([], {**inputs, **arguments}) if isinstance(inputs, Mapping) else ([inputs], arguments)
    first = [*positional, *named.values()][0]
    if isinstance(first, str) or not len(first):
        raise UserError("layer_statistics takes a batch; give one or more samples, or a list of sentences.")
    statistics = LayerStatistics(block_output)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for row in range(len(first)):
            own = {name: values[row : row + 1] for name, values in named.items()}
            if "attention_mask" in own:  # Of a model without our variants, the padding could not be seen.
                real = own["attention_mask"][0].bool()
                own = {name: values[:, real] for name, values in own.items()}
            with recording(model) as layers:
                model(*(values[row : row + 1] for values in positional), **own)
            statistics.add(layers)
    return statistics.frame()
