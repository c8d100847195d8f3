import pytest
import torch
from safetensors.torch import load_file

from robust_attention.errors import UserError
from robust_attention.ops import elliptical_attention, scaled_attention, softmax_attention
from tests.commands import CHECKOUT


def draw(count, shape=(2, 2, 9, 8)):
    return torch.randn(count, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("case", "attend", "extra"),
    [
        ("elliptical", elliptical_attention, "prev_v"),
        ("scaled_matrix", scaled_attention, "matrix"),
        ("scaled_scalar", scaled_attention, "alpha"),
    ],
)
def test_matches_the_authors_code(case, attend, extra):
    golden = load_file(CHECKOUT / "tests/golden/attention.safetensors")
    inputs = {name: golden[f"{case}.{name}"].double().requires_grad_() for name in ("q", "k", "v", extra)}
    out = attend(**inputs)
    out.backward(golden[f"{case}.grad_out"].double())
    found = {"out": out, **{f"grad_{name}": tensor.grad for name, tensor in inputs.items()}}
    torch.testing.assert_close(found, {name: golden.get(f"{case}.{name}") for name in found}, atol=1e-9, rtol=0)


def test_a_causal_elliptical_row_is_the_last_row_of_its_prefix():
    inputs = draw(4)
    rows = [elliptical_attention(*inputs[:, :, :, : end + 1])[:, :, -1] for end in range(9)]
    torch.testing.assert_close(elliptical_attention(*inputs, causal=True), torch.stack(rows, 2))


def test_unchanged_values_give_softmax_at_the_chosen_scale():
    q, k, v = draw(3)
    torch.testing.assert_close(elliptical_attention(q, k, v, v), softmax_attention(q, k, v))
    torch.testing.assert_close(elliptical_attention(q, k, v, v, scale=1), (q @ k.mT).softmax(-1) @ v)


def test_a_causal_matrix_is_the_lower_triangle_of_its_leading_block():
    (q, k, v), (matrix,) = draw(3), draw(1, (2, 12, 12))
    expected = softmax_attention(q, k, v - matrix[:, :9, :9].tril() @ v, causal=True)
    torch.testing.assert_close(scaled_attention(q, k, v, matrix=matrix, causal=True), expected)


@pytest.mark.parametrize("form", ["elliptical", "matrix", "alpha"])
def test_padding_anywhere_in_a_text_moves_nothing(form):
    def attend(q, k, v, previous, **masks):
        if form == "elliptical":
            return elliptical_attention(q, k, v, previous, causal=True, **masks)
        return scaled_attention(
            q, k, v, causal=True, **{form: draw(1, (2, 9, 9))[0] if form == "matrix" else 0.7}, **masks
        )

    inputs, padding = draw(4), torch.tensor([1, 1, 0, 0, 1, 0, 0, 0, 1], dtype=torch.bool)
    padded = attend(*inputs.masked_fill(padding[:, None], torch.nan), key_padding_mask=padding.expand(2, -1))
    torch.testing.assert_close(padded[:, :, ~padding], attend(*inputs[:, :, :, ~padding]))
    assert padded.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": torch.zeros(2, 12, 12)}, "2 heads of 9 tokens"),
        ({"matrix": torch.zeros(2, 8, 8), "causal": True}, "at most as many tokens"),
        ({}, "either matrix or alpha"),
        ({"matrix": torch.zeros(2, 9, 9), "alpha": 1.0}, "either matrix or alpha"),
    ],
)
def test_a_form_that_does_not_fit_is_named(options, message):
    with pytest.raises(UserError, match=message):
        scaled_attention(*draw(3), **options)
