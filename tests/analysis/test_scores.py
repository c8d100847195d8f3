"""The diagnostics against direct computations, planted values and chance."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

from robust_attention.analysis.heads import gram_spectra, head_scores
from robust_attention.analysis.kernel_pca import KernelPca, Values
from robust_attention.analysis.projection import projection_terms
from robust_attention.analysis.similarity import Profile, similarities
from robust_attention.analysis.tally import Tally
from robust_attention.analysis.verdicts import differences, verdict
from robust_attention.errors import UserError

SIGN_SAFE = ("linear_cka", "kernel_cka", "column_match", "subspace_overlap")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def written_out(k):
    """E, g and the centred, normalised Gram matrix of one head."""
    gram = (k @ k.T / math.sqrt(k.shape[1])).exp()
    g, centre = gram.sum(1, keepdim=True), torch.eye(len(k), dtype=k.dtype) - 1 / len(k)
    return gram, g, centre, centre @ (gram / g / g.T) @ centre


@pytest.mark.parametrize("std", [0.3, 1, 2])
def test_kernel_pca_values_score_one_whatever_their_signs(std):
    q, k = std * normal(2, 1, 40, 8)
    _, g, centre, gram = written_out(k[0])
    values = centre @ torch.linalg.eigh(gram).eigenvectors.flip(1)[:, :8] / g * normal(8, seed=1).sign()
    found = head_scores(q, k, values[None])
    for control in ("learned", "planted"):
        assert [found[control][name].item() for name in SIGN_SAFE] == pytest.approx([1] * 4, abs=1e-6)
        assert max(found[control][name] for name in ("gamma_relative", "eigenvector_residual")) < 1e-5
    assert max(found[control]["subspace_overlap"] for control in ("gaussian", "shuffled")) < 0.5
    # Orthonormal axes make the two forms of the loss equal.
    assert found["planted"]["log10_full"].item() == pytest.approx(found["planted"]["log10_short"].item(), abs=1e-6)


def test_two_gaussian_matrices_score_the_known_chance_levels():
    found = similarities(*(Profile(Values.plain(x)) for x in normal(2, 12, 197, 64)))
    expected = {
        "direct_cosine": 0,
        "optimal_cosine": 0.318,
        "optimal_cosine_max": 0.5,
        "linear_cka": 0.25,
        "kernel_cka": 0.36,
        "subspace_overlap": 64 / 197,
        "column_match": 0.17,  # On |cos|; matching the signed cosines gives 0.15.
    }
    assert {name: found[name].mean().item() for name in expected} == pytest.approx(expected, abs=0.012)


def test_chance_follows_the_heads_own_keys():
    q, k, v = normal(3, 4, 197, 64)
    found = [head_scores(q, std * k, v, controls=("gaussian",))["gaussian"]["linear_cka"].mean() for std in (0.3, 1, 2)]
    assert found == pytest.approx([0.28, 0.19, 0.06], abs=0.025)


def features(x, degree=24):
    """The Taylor series of exp(x·y/√2), in two dimensions."""
    x = x / 2**0.25
    powers = [(i, j) for i, j in itertools.product(range(degree), repeat=2) if i + j < degree]
    return torch.stack(
        [x[:, 0] ** i * x[:, 1] ** j / math.sqrt(math.factorial(i) * math.factorial(j)) for i, j in powers], 1
    )


@pytest.mark.parametrize("softmax", [True, False], ids=["softmax", "another output"])
def test_the_losses_equal_those_of_an_explicit_feature_map(softmax):
    q, k, v, other = 0.7 * normal(4, 9, 2)
    keys = features(k)
    phi = features(q) / (features(q) @ keys.sum(0))[:, None]
    axes = v.T @ keys
    h = phi @ axes.T if softmax else other
    reconstruction, lengths = h @ axes, (phi.square().sum(1), h.square().sum(1))
    expected = {
        "log10_feature_norm": lengths[0].mean(),
        "log10_output_norm": lengths[1].mean(),
        "log10_reconstruction_norm": reconstruction.square().sum(1).mean(),
        "log10_short": (lengths[0] - lengths[1]).mean().abs(),
        "log10_short_absolute": (lengths[0] - lengths[1]).abs().mean(),
        "log10_full": (phi - reconstruction).square().sum(1).mean(),
    }
    expected = {name: value.log10() for name, value in expected.items()}
    expected["short_sign"] = (lengths[0] - lengths[1]).mean().sign()
    expected["explained"] = torch.cosine_similarity(phi, reconstruction).square().mean()
    found = projection_terms(q[None], k[None], Values.plain(v[None]), None if softmax else other[None])
    torch.testing.assert_close({name: value[0] for name, value in found.items()}, expected)


def test_shrunk_outputs_lower_the_short_loss_but_explain_no_more():
    q, k, v = normal(3, 1, 30, 4)
    large, small = (projection_terms(q, k, Values.plain(scale * v)) for scale in (100, 10))
    assert small["log10_short"] < large["log10_short"] - 1
    torch.testing.assert_close(small["explained"], large["explained"])


def test_the_gamma_test_and_the_spectra_equal_their_definitions():
    k, v = normal(2, 12, 3)
    raw, g, centre, gram = written_out(k)
    vectors = centre @ (g * v)
    image = gram @ vectors
    pairs = torch.stack([torch.combinations(column) for column in (image / (12 * vectors)).T])
    gaps = (pairs[..., 0] - pairs[..., 1]).abs()
    rest = image - vectors * (vectors * image).sum(0) / vectors.square().sum(0)
    expected = [gaps.mean(), (gaps / pairs.abs().amax(2)).mean(), (rest.norm(dim=0) / image.norm(dim=0)).mean()]
    found = KernelPca(k[None]).eigenvector_scores(Values.plain(v[None]))
    torch.testing.assert_close([value[0] for value in found.values()], expected)

    standard = written_out((k - k.mean(1, keepdim=True)) / k.std(1, keepdim=True))
    matrices = [centre @ raw @ centre, gram, centre @ standard[0] @ centre, standard[3]]
    spectra = [torch.linalg.eigvalsh(matrix).flip(0)[None, :3].log10() for matrix in matrices]
    torch.testing.assert_close(list(gram_spectra(k[None]).values()), spectra)


def test_padding_is_left_out():
    q, k, v = normal(3, 2, 20, 4)
    padded = head_scores(q, k, v, key_padding_mask=torch.arange(20) >= 15)
    torch.testing.assert_close(padded, head_scores(q[:, :15], k[:, :15], v[:, :15]))
    with pytest.raises(UserError, match="need more than 4 tokens"):
        head_scores(q, k, v, key_padding_mask=torch.arange(20) >= 4)


def test_large_keys_do_not_overflow_and_a_head_without_axes_fails_alone():
    q, k, v = normal(3, 4, 20, 8)
    k[0], k[1], k[2] = 60 * k[0] / k[0].norm(dim=1, keepdim=True), 100 * k[1], k[2, :1]
    found = head_scores(q, k, v)
    assert found["planted"]["subspace_overlap"].nan_to_num(-1).tolist() == pytest.approx([1, -1, -1, 1])
    assert {tuple(one["log10_full"].isnan().tolist()) for one in found.values()} == {(False, True, True, False)}
    assert all(term.isfinite().all() for term in projection_terms(q, k, Values.plain(v)).values())
    spectra = gram_spectra(k)
    assert spectra["raw"][0, 0].item() == pytest.approx(3600 / math.sqrt(8) / math.log(10))
    assert all(spectrum.isfinite().all() for spectrum in spectra.values())


def test_a_tally_gives_students_interval_and_counts_failures():
    tally, values = Tally(), [1.0, 4.0, 2.5, 7.0]
    for value in values:
        tally.add([value, np.nan, 3 if value == 4 else np.inf])
    low, high = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert tally.summary() == {
        "mean": [pytest.approx(3.625), None, 3],
        "margin": [pytest.approx((high - low) / 2), None, None],
        "failed": [0, 4, 3],
    }


@pytest.mark.parametrize(
    ("score", "planted", "learned", "shuffled", "untrained", "margin", "text"),
    [
        ("linear_cka", 0.02, 0.02, 0, 0, 0.01, "cannot tell the planted case from chance"),
        ("linear_cka", -0.5, -0.5, 0, 0, 0.01, "cannot tell the planted case from chance"),
        ("linear_cka", 0.5, 0.005, 0, 0, 0.01, "at chance"),
        ("linear_cka", 0.5, 0.1, 0, 0, 0.3, "too few samples to say"),
        ("linear_cka", 0.5, -0.1, 0, 0, 0.01, "further from the planted case than chance is"),
        ("gamma_relative", -0.5, -0.1, 0, 0, 0.01, "20.0% ± 2.0% of the way to the planted case"),
        ("optimal_cosine", 0.5, 0.1, 0.1, 0, 0.01, "20.0% ± 2.0% of the way to the planted case"),
        ("linear_cka", 0.5, 0.1, 0.1, 0, 0.01, ", but no further than shuffled values"),
        ("linear_cka", 0.5, 0.1, 0, 0.095, 0.01, ", but no further than the untrained model"),
    ],
)
def test_verdicts_where_chance_is_zero(score, planted, learned, shuffled, untrained, margin, text):
    means = {"planted": planted, "learned": learned, "shuffled": shuffled, "untrained": untrained}
    paired = differences(means | {"gaussian": 0, "untrained_gaussian": 0})
    assert verdict(score, {name: {"mean": x, "margin": margin} for name, x in paired.items()})["text"].endswith(text)
