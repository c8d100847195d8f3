"""Every score of one layer's heads on one sample, for the learned values and for their controls."""

import torch
from torch import Tensor

from robust_attention.analysis.kernel_pca import KernelPca, Values, log10_spectrum, standardised
from robust_attention.analysis.projection import projection_terms
from robust_attention.analysis.similarity import Profile, similarities
from robust_attention.errors import UserError

Scores = dict[str, Tensor]

CONTROLS = ("learned", "gaussian", "shuffled", "planted", "noisy")

_NOISE_SHARE = 0.01


def require_enough_tokens(k: Tensor, advice: str) -> None:
    tokens, width = k.shape[-2:]
    if tokens <= width:
        raise UserError(
            f"Heads {width} wide need more than {width} tokens for as many axes, and get {tokens}; {advice}."
        )


def head_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    output: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    controls: tuple[str, ...] = CONTROLS,
    seed: int = 0,
) -> dict[str, Scores]:
    """For each control and score, one number for each head; NaN where that failed numerically.

    Args:
        q, k, v: one sample's, [H, N, D].
        output: what the layer returned, for one more loss. The others take softmax attention over all tokens.
        key_padding_mask: [N], true at padding.
    """
    if q.ndim != 3 or not q.shape == k.shape == v.shape:
        raise UserError(f"q, k and v are {[list(x.shape) for x in (q, k, v)]}; give one sample's, each as [H, N, D].")
    real = slice(None) if key_padding_mask is None else ~key_padding_mask.cpu()
    q, k, v = (x.detach().cpu().double()[:, real] for x in (q, k, v))
    output = None if output is None else output.detach().cpu().double()[:, real]
    require_enough_tokens(k, "give a longer sample")

    generator, pca = torch.Generator().manual_seed(seed), KernelPca(k)
    noise = torch.randn(v.shape, generator=generator, dtype=v.dtype)
    order = torch.randperm(v.shape[1], generator=generator)
    signs = 2 * torch.randint(2, v[:, :1].shape, generator=generator) - 1
    signed = pca.values._replace(matrix=pca.values.matrix * signs)
    plain = {"learned": v, "gaussian": noise * v.std((1, 2), keepdim=True), "shuffled": v[:, order]}
    # The values for the similarities, and those for the loss.
    candidates = {name: (Values.plain(matrix),) * 2 for name, matrix in plain.items()} | {
        "planted": (signed, pca.orthonormal_values),
        "noisy": (_with_noise(signed, noise), _with_noise(pca.orthonormal_values, noise)),
    }
    expected, found = Profile(pca.values), {}
    for name in controls:
        values, axes = candidates[name]
        found[name] = (
            similarities(Profile(values), expected) | pca.eigenvector_scores(values) | projection_terms(q, k, axes)
        )
    if output is not None and "learned" in found:
        found["learned"]["log10_full_own_output"] = projection_terms(q, k, Values.plain(v), output)["log10_full"]

    # A head counts for all controls or for none, so that their means are over the same heads.
    def sound(score: str) -> Tensor:
        return pca.resolved & torch.stack([one[score] for one in found.values() if score in one]).isfinite().all(0)

    return {name: {score: x.where(sound(score), torch.nan) for score, x in one.items()} for name, one in found.items()}


def _with_noise(values: Values, noise: Tensor) -> Values:
    matrix, log_scale = values.rescaled()
    size = _NOISE_SHARE * matrix.square().mean(1, keepdim=True).sqrt()
    return Values(matrix + size * noise, log_scale.expand_as(values.log_rows))


def gram_spectra(k: Tensor) -> Scores:
    """log10 of the top D eigenvalues, [H, D], from one sample's keys without padding."""
    k = k.detach().cpu().double()
    return {
        gram + suffix: log10_spectrum(keys, gram == "normalised")
        for suffix, keys in (("", k), ("_standardised", standardised(k)))
        for gram in ("raw", "normalised")
    }
