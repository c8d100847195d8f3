import pytest
import torch
from torch import nn

from robust_attention.models.adaptive_softmax import AdaptiveSoftmax
from robust_attention.models.decoder import Decoder, DecoderConfig

SHAPE = DecoderConfig(context=12, width=32, depth=2, heads=2, mlp_ratio=2, cutoffs=[5, 12, 500])
RPC = {"name": "rpc", "layers": "all", "iterations": 2, "lam": 0.3, "threshold": "pcp"}
EVERY_ATTENTION = pytest.mark.parametrize(
    "attention",
    [{"name": "softmax"}, {"name": "symmetric"}, RPC | {"backend": "reference"}, RPC | {"backend": "triton"}],
    ids=lambda attention: attention.get("backend", attention["name"]),
)


def decoder(attention, device):
    """With weights large enough for attention to matter."""
    torch.manual_seed(0)
    model = Decoder(SHAPE, 30, attention).to(device).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.15 if weight.ndim > 1 else 1)
    return model, torch.randint(30, (1, 12), device=device)


@EVERY_ATTENTION
def test_later_tokens_change_no_earlier_output(attention, device):
    model, tokens = decoder(attention, device)
    assert all(share > 0.05 for share in model.features(tokens)[1].statistics.values())
    before, after = model(tokens), model(torch.cat([tokens[:, :7], (tokens[:, 7:] + 1) % 30], 1))
    assert torch.equal(before[:, :7], after[:, :7])
    assert not torch.allclose(before[:, 7:], after[:, 7:])
    torch.testing.assert_close(model(tokens[:, :7]), before[:, :7], atol=1e-4, rtol=1e-4)


@EVERY_ATTENTION
def test_padding_on_either_side_changes_nothing(attention, device):
    model, tokens = decoder(attention, device)
    padding = torch.tensor([[1] * 3 + [0] * 7 + [1] * 2], dtype=torch.bool, device=device)
    padded = model(tokens.masked_fill(padding, -100), padding)
    assert padded.isfinite().all()
    torch.testing.assert_close(padded[:, 3:10], model(tokens[:, 3:10]), atol=1e-4, rtol=1e-4)


def test_a_block_is_pytorchs_post_norm_layer():
    block = decoder({"name": "softmax"}, "cpu")[0].blocks[0]
    theirs = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    theirs.linear1, theirs.linear2, theirs.norm1, theirs.norm2 = block.mlp.fc1, block.mlp.fc2, block.norm1, block.norm2
    theirs.self_attn.in_proj_weight, theirs.self_attn.out_proj.weight = block.attn.qkv.weight, block.attn.proj.weight
    x = torch.randn(2, 12, 32)
    torch.testing.assert_close(block(x)[0].output, theirs(x, nn.Transformer.generate_square_subsequent_mask(12)))


@pytest.mark.parametrize("cutoffs", [[], [5], [5, 12, 29, 30, 500]])
def test_the_adaptive_softmax_is_a_distribution_and_its_losses_agree(cutoffs):
    head, embedding, hidden = AdaptiveSoftmax(8, 30, cutoffs), torch.randn(30, 8), torch.randn(30, 8)
    for weight in head.parameters():
        nn.init.normal_(weight)
    log_probabilities = head(hidden, embedding)
    torch.testing.assert_close(log_probabilities.logsumexp(-1), torch.zeros(30), atol=1e-5, rtol=0)
    torch.testing.assert_close(head.losses(hidden, embedding, torch.arange(30)), -log_probabilities.diagonal())


def test_the_small_model_has_the_published_size():
    with torch.device("meta"):
        model = Decoder(DecoderConfig(), 267_735, {"name": "softmax"})
    block = 4 * 128 * 128 + 2 * 128 * 2048 + 2048 + 128 + 4 * 128
    assert sum(weight.numel() for weight in model.parameters()) == (267_735 + 3) * 129 + 16 * block
