import copy

import pytest
import timm
import torch

from robust_attention import swap_attention
from robust_attention.attention import variant_names
from robust_attention.errors import UserError
from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def create(name="deit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2, "num_classes": 4}
    model = timm.create_model(name, **small, **options)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deit_tiny_patch16_224", {"drop_path_rate": 0.5, "attn_drop_rate": 0.2, "proj_drop_rate": 0.2}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
        ("vit_small_patch14_reg4_dinov2", {}),
        ("vit_base_patch16_siglip_224", {}),
        ("vit_base_patch16_clip_224", {"qk_norm": True, "qkv_bias": False, "scale_attn_norm": True}),
    ],
)
def test_softmax_leaves_a_model_unchanged(name, options, training):
    original = create(name, **options).train(training)
    swapped = copy.deepcopy(original)
    report = swap_attention(swapped, "softmax")
    assert (report.kept, report.dropped, report.added) == (list(original.state_dict()), [], [])
    outputs = []
    for model in (original, swapped):
        torch.manual_seed(0)
        outputs.append([model(IMAGES), model.forward_intermediates(IMAGES, intermediates_only=True)])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("name", variant_names())
def test_a_swapped_model_equals_ours_and_trains(name):
    model = create()
    swap_attention(model, name)
    ours = VisionTransformer(
        ViTConfig(image_size=32, patch_size=8, width=24, depth=3, heads=2),
        4,
        {"name": name, "share_qk": name == "symmetric"},
    )
    ours.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(IMAGES), ours.eval()(IMAGES))
    if name == "primal":
        with pytest.raises(UserError, match="auxiliary loss"):
            model.train()(IMAGES)
        return

    optimiser = torch.optim.Adam(model.train().parameters(), 1e-2)
    for _ in range(20):
        optimiser.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(IMAGES), torch.arange(4))).backward()
        optimiser.step()
    assert loss < 0.3
    assert all(weight.grad is not None for weight in model.parameters())


def test_only_the_replaced_layers_of_this_model_lose_their_queries():
    model, other = create("vit_small_patch14_reg4_dinov2", qk_norm=True), create()
    before, weight = other(IMAGES), model.blocks[1].attn.qkv.weight
    report = swap_attention(model, "rpc", layers=[1], iterations=2)
    assert report.dropped == [
        f"blocks.1.attn.{n}" for n in ("qkv.weight[q]", "qkv.bias[q]", "q_norm.weight", "q_norm.bias")
    ]
    assert torch.equal(model.blocks[1].attn.qkv.weight, weight[24:])
    assert torch.equal(other(IMAGES), before)
    assert torch.equal(create()(IMAGES), before)
    assert len(swap_attention(other, "rpc", share_qk=True).dropped) == 6


def test_a_matrix_counts_every_prefix_token_and_follows_the_models_type():
    model = create("vit_small_patch14_reg4_dinov2").double()
    assert swap_attention(model, "scaled", layers=[2], form="matrix").added == ["blocks.2.attn.variant.matrix"]
    assert model.blocks[2].attn.variant.matrix.shape == (2, 21, 21)
    assert model(IMAGES.double()).isfinite().all()


def test_elliptical_survives_checkpointing_and_says_where_it_cannot_run():
    model = create()
    swap_attention(model, "elliptical")
    checkpointed = copy.deepcopy(model)
    checkpointed.set_grad_checkpointing()
    assert (model.blocks[1].recompute, checkpointed.blocks[1].recompute) == (False, True)
    found = [torch.autograd.grad(one(IMAGES).square().sum(), list(one.parameters())) for one in (model, checkpointed)]
    torch.testing.assert_close(*found)
    with pytest.raises(UserError, match="called one by one"):
        model.forward_intermediates(IMAGES)
    with pytest.raises(UserError, match="neither attn_mask"):
        model(IMAGES, attn_mask=torch.ones(17, 17, dtype=torch.bool))
    with pytest.raises(UserError, match="swapped before"):
        swap_attention(model, "rpc")


def rescaled():
    model = create()
    model.blocks[2].attn.scale = 1.0
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: create(attn_layer="diff"), "blocks.0.attn is a DiffAttention"),
        (lambda: create("vit_base_patch16_rpn_224"), "blocks.0 is a ResPostBlock"),
        (rescaled, "a scale of its own"),
        (lambda: timm.create_model("test_resnet"), "ResNet cannot be changed"),
    ],
)
def test_what_it_does_not_know_is_refused_untouched(build, message):
    model = build()
    modules = list(model.modules())
    with pytest.raises(UserError, match=message):
        swap_attention(model, "rpc")
    assert list(model.modules()) == modules


def test_a_state_that_is_lost_between_blocks_is_named():
    model = timm.create_model("test_vit")
    swap_attention(model, "pid")
    with pytest.raises(UserError, match="called one by one"):
        model.forward_intermediates(torch.rand(1, 3, 160, 160))
